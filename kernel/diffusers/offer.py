"""Brings calls and timesteps to the policy: directly, or from a compiled graph as operators that hide it."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .._ops import add_op_namespace_prefix
from ..calls.sdpa import in_token_major_memory, torch_attention
from ..policy import Call
from ..reference.exact import token_major_like
from .patch import Place

# The names of a timestep, the likeliest first. A model of several media has one for each, such as `vision_timesteps`.
TIMESTEPS = (r"t|timesteps?", r"(\w+_)?(time|timesteps?|timestep_ratio|sigmas?)")


class Clock:
    """A denoiser's forward pre-hook, which reports each call's timestep."""

    def __init__(self, place: Place, positions: dict[str, int]) -> None:
        self._place, self._positions = place, positions

    def __call__(self, network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name, position in self._positions.items():
            by_position = position < len(args)
            given = args[position] if by_position else kwargs.get(name)
            if isinstance(given, (int, float)) or (isinstance(given, Tensor) and given.numel()):
                break
        else:
            return None
        if not torch.compiler.is_compiling():
            return self._place.denoiser.begin(torch.as_tensor(given).detach())
        # The model goes on with the operator's result, which keeps it in the graph and ahead of the blocks.
        timestep = _BEGIN(self._place.handle, torch.as_tensor(given))
        if by_position:
            return (*args[:position], timestep, *args[position + 1 :]), kwargs
        return args, {**kwargs, name: timestep}


def timestep_arguments(network: nn.Module) -> dict[str, int]:
    """Their positions by name. A wrapper that passes its arguments on, as PEFT's does, has those of what it wraps."""
    parameters = list(inspect.signature(type(network).forward).parameters.values())[1:]
    passes_on = [each.kind for each in parameters] == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    if passes_on and not hasattr(type(network), "config_name"):  # a diffusers model's children are only its parts
        return next(filter(None, map(timestep_arguments, network.children())), {})
    names = [each.name for each in parameters]
    return {name: names.index(name) for pattern in TIMESTEPS for name in names if re.fullmatch(pattern, name)}


def offer(place: Place, *arguments: Any) -> list[Tensor]:
    return OPERATOR(place.handle, *arguments) if torch.compiler.is_compiling() else _attend(place, *arguments)


def _attend(
    place: Place, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, lse: bool
) -> list[Tensor]:
    """The result, from whichever kernel is chosen, and if `lse` its log-sum-exp."""
    lse_out = q.new_empty(q.shape[:3], dtype=torch.float32) if lse else None
    out = place.denoiser.attend(place, Call(q, k, v, mask, scale, causal, lse_out=lse_out))
    if out is not None:
        return [out] if lse_out is None else [out, lse_out]
    if lse:
        return _torch_attention_and_lse(q, k, v, scale)
    return [torch_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])]


def _torch_attention_and_lse(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> list[Tensor]:
    """For plain calls only, which are all that a ring makes. Torch's public function drops the log-sum-exp."""
    aten = torch.ops.aten
    if not q.is_cuda:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
    elif q.shape[3] % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, False)):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, scale=scale)
    return [out, lse[:, :, : q.shape[2]].float()]  # the last of them pads its rows


def _run(handle: Tensor, *arguments: Any) -> list[Tensor]:
    out, *lse = _attend(Place.of(handle), *arguments)
    return [in_token_major_memory(out), *(tensor.contiguous() for tensor in lse)]


def _describe(handle: Tensor, q: Tensor, *arguments: Any) -> list[Tensor]:
    lse = [q.new_empty(q.shape[:3], dtype=torch.float32)] if arguments[-1] else []
    return [token_major_like(q, q.dtype), *lse]


def _begin(handle: Tensor, timestep: Tensor) -> Tensor:
    Place.of(handle).denoiser.begin(timestep)
    return timestep.clone()


def _define(name: str, schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    name = add_op_namespace_prefix(name)
    # A CUDA graph would replay one step's decisions. Torch 2.7 has no such tag, and no graphs with CPU inputs.
    torch.library.define(
        name, schema, tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    )
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, describe)
    return functools.reduce(getattr, name.split("::"), torch.ops).default  # type: ignore[attr-defined]


_CALL = "(Tensor handle, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool lse) -> Tensor[]"
OPERATOR = _define("diffusers_attention", _CALL, _run, _describe)
_BEGIN = _define("diffusers_step", "(Tensor handle, Tensor t) -> Tensor", _begin, lambda _, t: torch.empty_like(t))
