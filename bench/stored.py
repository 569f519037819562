"""Versioned JSON, read into dataclasses and checked against their annotations."""

import dataclasses
import json
import sys
from collections.abc import Callable
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

Stored = TypeVar("Stored")
KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
}


class OtherFormat(ValueError):
    """The text is JSON, of something else."""


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of file. Its dataclass gives a default to each field that an earlier version lacks."""

    name: str
    version: int
    noun: str  # ends "is not ...", as "an INT8 Attention profile" does

    def write(self, value: Any) -> str:
        return json.dumps({"format": self.name, "version": self.version, **dataclasses.asdict(value)}, allow_nan=False)

    def read(self, kind: type[Stored], text: str | bytes, subject: str, check: Callable[[Stored], None]) -> Stored:
        """Raises ValueError with a sentence about `subject`. `check` raises it for what annotations cannot rule out."""
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{subject} is damaged: it is not valid JSON ({error}).") from None
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise OtherFormat(f'{subject} is not {self.noun}: its "format" is not "{self.name}".')
        version = stored.get("version")
        if type(version) is int and version > self.version:
            raise ValueError(
                f"{subject} is from a newer INT8 Attention (format version {version}, and this one reads "
                f"{self.version}). Update the node pack."
            )
        try:
            if version is None or rebuild(int, version, "version") < 1:
                raise ValueError(f"version is {'missing' if version is None else version}")
            value = rebuild(kind, stored, "")
            check(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{subject} is damaged: {error}.") from None
        return value


def rebuild(kind: Any, value: Any, path: str) -> Any:
    """Raises ValueError with the path of the first value that does not fit. Unknown fields are ignored."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always something or None
        return None if value is None else rebuild(arguments[0], value, path)
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{path} is {json.dumps(value):.40}, not one of {', '.join(arguments)}")
        return value
    if origin in (list, tuple):  # a tuple is always of one type and any length
        _require(list, value, path)
        return origin(rebuild(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value))
    _require(dict if dataclasses.is_dataclass(kind) else origin or kind, value, path)
    if origin is dict:
        return {key: rebuild(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    return _instance(kind, value, f"{path}." if path else "") if isinstance(value, dict) else kind(value)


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
