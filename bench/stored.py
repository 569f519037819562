"""Dataclasses from parsed JSON, checked against their annotations."""

import dataclasses
import json
import sys
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
}


def rebuild(kind: Any, value: Any, path: str) -> Any:
    """Raises ValueError with the path of the first value that does not fit. Unknown fields are ignored."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always something or None
        return None if value is None else rebuild(arguments[0], value, path)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{path} is {json.dumps(value):.40}, not one of {', '.join(arguments)}")
        return value
    _require(dict if dataclasses.is_dataclass(kind) else origin or kind, value, path)
    if origin is list:
        return [rebuild(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: rebuild(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    return _instance(kind, value, f"{path}." if path else "") if isinstance(value, dict) else value


def _instance(kind: Any, stored: dict[str, Any], prefix: str) -> Any:
    hints, found = get_type_hints(kind), {}
    for field in dataclasses.fields(kind):
        if field.name in stored:
            found[field.name] = rebuild(hints[field.name], stored[field.name], prefix + field.name)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    return kind(**found)


def _require(kind: Any, value: Any, path: str) -> None:
    fits = type(value) in (int, float) and abs(value) <= sys.float_info.max if kind is float else type(value) is kind
    if not fits:
        raise ValueError(f"{path} is {json.dumps(value):.40}, not {KINDS[kind]}")
