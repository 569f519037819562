"""Tells what other nodes put in ComfyUI's attention slot: a mere choice of backend, or a patch with an effect."""

import functools
import re
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from comfy.ldm.modules import attention as comfy_attention

# Core's functions that compute plain attention, and KJNodes' overrides that call one. Sparse backends are not here.
BACKEND = re.compile(
    r"attention3?_(override_)?(pytorch|sage|flash|xformers|basic|split|sub_quad|comfy_kitchen_int8|int8)"
)


def is_backend(function: Any) -> bool:
    """Whether INT8 can take its place. Anything that is not known may have an effect, and is kept."""
    default = getattr(comfy_attention.optimized_attention, "__wrapped__", None)
    return function is default or bool(BACKEND.fullmatch(_name(function, "__name__")))


def backend_name(function: Any) -> str:
    return _name(function, "__name__").removeprefix("attention_").removeprefix("override_")


def patch_name(function: Any) -> str:
    """As a rule it starts with the class of the node that made the patch."""
    return _name(function, "__qualname__").replace(".<locals>", "")


def with_backends_replaced(patch: Any, replace: Callable[[Any], Any], depth: int = 8) -> Any:
    """A patch that hands its calls to an earlier node's choice of backend, with `replace(choice)` in that place.

    It is a copy that shares all else with the patch, which stays as it is.
    """
    if not (depth and isinstance(patch, FunctionType) and patch.__closure__):
        return patch
    cells = list(patch.__closure__)
    for index, held in enumerate(_held(patch).values()):
        if isinstance(held, FunctionType) and held is not patch:
            chooses = "override" in held.__name__ and is_backend(held)
            other = replace(held) if chooses else with_backends_replaced(held, replace, depth - 1)
            if other is not held:
                cells[index] = CellType(other)
    if all(ours is theirs for ours, theirs in zip(cells, patch.__closure__, strict=True)):
        return patch
    copy = FunctionType(patch.__code__, patch.__globals__, None, patch.__defaults__, tuple(cells))
    copy.__kwdefaults__ = patch.__kwdefaults__
    return functools.update_wrapper(copy, patch)


def _name(function: Any, attribute: str) -> str:
    if getattr(function, "__qualname__", "").startswith("ModelPatcher.set_model_optimized_attention."):
        function = _held(function).get("optimized_attention", function)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, attribute, type(function).__name__)


def _held(function: FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, in the order of its cells."""
    empty = CellType()
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: None if cell == empty else cell.cell_contents for name, cell in cells}
