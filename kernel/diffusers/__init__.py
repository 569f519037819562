"""INT8 attention for diffusers: `enable(pipeline)`, `disable(pipeline)`, and an attention backend named "int8"."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn

from .. import TOLERANCES
from ..contract.tiles import PRECISIONS
from ..policy import DEFAULT_MAX_ERROR, ENGINES, Settings, find_blocks, puts_text_last
from ..policy.block_list import BlockList
from ..policy.blocks import uncompiled
from ..policy.effects import Asked
from . import backend
from .offer import Clock, timestep_arguments
from .patch import Denoiser, Patch, Place
from .steps import Steps, StepSettings
from .takeover import Forward

__all__ = ["ENGINES", "Patch", "disable", "enable", "register_backend"]

_DENOISER = re.compile("transformer|unet", re.IGNORECASE)


def enable(
    pipeline: Any,
    *,
    precision: str = "fast",
    timestep_scales: Sequence[float] | Tensor | None = None,
    min_tokens: int = 0,
    engine: str = "auto",
    start_percent: float = 0.0,
    end_percent: float = 1.0,
    exact_blocks: str | Iterable[int] = "",
    max_error: float = DEFAULT_MAX_ERROR,
    sparsity: str | float = "off",
    warm_up: float = 0.0,
    seed: int = 0,
    dense_last_steps: int = 0,
    dense_blocks: str | Iterable[int] = "",
) -> Patch:
    """Put every denoiser of a pipeline, or a bare denoiser, on INT8 attention. A second call replaces the first.

    Args:
        timestep_scales: multiply the range that K is quantized to, and are spread evenly over the scheduler's steps.
        min_tokens: calls with fewer queries or keys are declined; 0 declines those where stock attention is faster.
        engine: "reference" does the kernel's arithmetic in plain torch, on any device.
        start_percent, end_percent: the part of the scheduler's steps, from 0 to 1, that runs in INT8.
        exact_blocks: blocks of each denoiser that stay on stock attention, such as "0, 38-39, -1" or [0, -1].
        max_error: a layer whose measured error is over this moves to a safer path. 0 turns the guard off.
        sparsity: "off", "balanced", "aggressive", or the relative error that skipping tiles may add, by an estimate.
        warm_up: the part of the INT8 steps that runs dense in "accurate" before sparse attention starts.
        seed: of sparse attention's draws.
        dense_last_steps, dense_blocks: with sparsity, these skip nothing, and stay in INT8.
    """
    networks = _denoisers(pipeline)
    fractions = {"start_percent": start_percent, "end_percent": end_percent, "max_error": max_error, "warm_up": warm_up}
    for name, value in fractions.items():
        if not (isinstance(value, (int, float)) and 0 <= value <= 1):
            raise ValueError(f"{name} is {value!r}, and must be from 0 to 1.")
    if not isinstance(seed, int):
        raise ValueError(f"seed is {seed!r}, and must be a whole number.")
    if not (isinstance(dense_last_steps, int) and dense_last_steps >= 0):
        raise ValueError(f"dense_last_steps is {dense_last_steps!r}, and must be a whole number from 0.")
    exact, dense = _block_list(exact_blocks, "exact_blocks"), _block_list(dense_blocks, "dense_blocks")
    settings = replace(_settings(precision, min_tokens, engine), max_error=max_error, tolerance=_tolerance(sparsity))
    if start_percent > end_percent:
        raise ValueError(f"start_percent is {start_percent}, and must not be after end_percent, {end_percent}.")
    by_step = StepSettings(_scales(timestep_scales), start_percent, end_percent, warm_up, dense_last_steps)
    steps = Steps(by_step, pipeline)
    patch = Patch(Asked(settings.tolerance, "schedule" if by_step.scales else None), steps)
    places = {}
    for network in networks:
        blocks = find_blocks(network)
        if faults := exact.warnings(len(blocks)) + dense.warnings(len(blocks)):
            raise ValueError(" ".join(faults))
        own = replace(settings, exact_blocks=exact.resolve(len(blocks)), dense_blocks=dense.resolve(len(blocks)))
        if by_step != StepSettings() and not (timestep_arguments(network) or steps.scheduler_counts()):
            raise ValueError(f"{type(network).__name__} takes no timestep, so no setting can depend on the step.")
        denoiser = Denoiser(patch, replace(own, text_last=puts_text_last(network)), seed)
        modules = {module: Place(denoiser, _block(name, blocks), name) for name, module in _attention(network)}
        for module in modules:
            backend.require_compatible(module.processor)
        places[network] = Place(denoiser, None), modules
    disable(pipeline)
    for network, (whole, modules) in places.items():
        parts: list[Any] = [Forward(module, place) for module, place in modules.items()]
        if positions := timestep_arguments(network):
            parts.append(network.register_forward_pre_hook(Clock(whole, positions), with_kwargs=True))
        vars(network)["_int8_parts"] = parts
    return patch


def disable(pipeline: Any) -> None:
    """Undo `enable`, so that results are the stock ones again, bit for bit."""
    for network in _networks(pipeline):
        for part in vars(network).pop("_int8_parts", ()):
            part.remove()


def register_backend(*, precision: str = "fast", min_tokens: int = 0, engine: str = "auto") -> Patch:
    """Let `set_attention_backend("int8")` select our kernel. It changes no default.

    A backend is told neither the block nor the step, so it has no guard. On a model that is also given to `enable`,
    that call's settings and guard apply instead of these.
    """
    patch, settings = Patch(), replace(_settings(precision, min_tokens, engine), max_error=0)
    backend.register(Place(Denoiser(patch, settings), None))
    return patch


def _settings(precision: str, min_tokens: int, engine: str) -> Settings:
    for name, value, allowed in (("precision", precision, PRECISIONS), ("engine", engine, ENGINES)):
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}, and must be one of {', '.join(allowed)}.")
    if not isinstance(min_tokens, Real):
        raise ValueError(f"min_tokens is {min_tokens!r}, and must be a number.")
    return Settings(precision, min_tokens, engine)


def _scales(given: Sequence[float] | Tensor | None) -> tuple[float, ...]:
    try:
        scales = () if given is None else tuple(map(float, given))
    except (TypeError, ValueError) as error:
        raise ValueError(f"timestep_scales is {given!r}, and must be a list of numbers.") from error
    for index, scale in enumerate(scales):
        if not 0 < scale < math.inf:
            raise ValueError(f"timestep_scales[{index}] is {scale}, and must be positive and finite.")
    return scales


def _block_list(blocks: str | Iterable[int], name: str) -> BlockList:
    if not isinstance(blocks, Iterable):
        raise ValueError(f'{name} is {blocks!r}, and must be a list such as [0, -1] or "0, 38-39".')
    return BlockList.parse(blocks if isinstance(blocks, str) else ",".join(map(str, blocks)), name)


def _tolerance(sparsity: str | float) -> str | float:
    named = {"off": 0.0, **TOLERANCES}
    tolerance = named.get(sparsity) if isinstance(sparsity, str) else sparsity
    if not (isinstance(tolerance, (int, float)) and 0 <= tolerance < 1):
        raise ValueError(f"sparsity is {sparsity!r}, and must be {', '.join(named)} or a tolerance below 1.")
    return tolerance and sparsity


def _networks(pipeline: Any) -> list[nn.Module]:
    if isinstance(pipeline, nn.Module):
        return [uncompiled(pipeline)]
    parts = {**getattr(pipeline, "__dict__", {}), "transformer": getattr(pipeline, "transformer", None)}
    modules = {name: uncompiled(part) for name, part in parts.items() if isinstance(part, nn.Module)}
    found = [module for name, module in modules.items() if _DENOISER.search(f"{name} {type(module).__name__}")]
    if not found:
        raise ValueError(f"{type(pipeline).__name__} is neither a transformer or UNet nor a pipeline that has one.")
    return list(dict.fromkeys(found))


def _denoisers(pipeline: Any) -> list[nn.Module]:
    networks = _networks(pipeline)
    if found := [network for network in networks if _attention(network)]:
        return found
    raise ValueError(f"{type(networks[0]).__name__} has no diffusers attention modules.")


def _attention(module: nn.Module, name: str = "") -> list[tuple[str, Any]]:
    """The outermost attention modules, named as `find_blocks` names modules."""
    module = uncompiled(module)
    if hasattr(module, "processor"):
        return [(name, module)]
    return [found for key, child in module.named_children() for found in _attention(child, f"{name}.{key}".lstrip("."))]


def _block(name: str, blocks: list[str]) -> int | None:
    return next((number for number, block in enumerate(blocks) if f"{name}.".startswith(f"{block}.")), None)
