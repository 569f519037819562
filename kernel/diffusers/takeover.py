"""Takes over the attention calls of one diffusers module. The model keeps its own processors.

Diffusers' default backend and its older processors end in torch's scaled_dot_product_attention, and our own backend
in an operator. Both are caught while the module runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..calls.sdpa import as_autocast_would, torch_attention, why_torch_only
from .offer import OPERATOR, offer
from .patch import Place


class Forward:
    """Stands in for one attention module's `forward`. Torch's hooks would leave the takeover on after Ctrl+C."""

    def __init__(self, module: nn.Module, place: Place) -> None:
        self._module = module
        self._place: Place | None = place
        self._slot = _innermost_forward(module)
        self._inner = getattr(*self._slot)
        self._was_wrapped = "forward" in vars(module)
        setattr(*self._slot, self._run)  # for any other kind of callable, the compiler makes a graph for each block

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._place is None:
            return self._inner(*args, **kwargs)
        takeover = _Takeover(self._place)
        with takeover:
            result = self._inner(*args, **kwargs)
        if not takeover.saw_a_call:
            processor = type(self._module.processor).__name__
            if "Linear" not in processor:  # linear attention has no softmax to quantize
                self._place.denoiser.pass_over(f"{processor} ran on another attention backend", unexpected=True)
        return result

    def remove(self) -> None:
        # Offloading and caching hooks may have wrapped this one since. Then it stays, and only passes calls on.
        self._place = None
        if getattr(*self._slot) == self._run:
            delattr(*self._slot)
            if self._was_wrapped:
                setattr(*self._slot, self._inner)


def _innermost_forward(module: nn.Module) -> tuple[object, str]:
    """Where it is kept. Above diffusers' hooks, a cached step would look like a lost call, and to remove the cache
    would remove us."""
    hooks = getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", None)
    if not hooks:
        return module, "forward"
    return hooks[0], "original_forward" if getattr(hooks[0], "original_forward", None) else "forward"


class _Takeover(TorchFunctionMode):
    """Unlike the policy's `SdpaTakeover`, it can be traced into one graph."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place
        self.saw_a_call = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch_attention:
            self.saw_a_call = True
            return self._attend(*args, **(kwargs or {}))
        if func is OPERATOR:
            self.saw_a_call = True
            return offer(self._place, *args[1:])
        if func is Tensor.unflatten:  # torch 2.11 cannot trace that method from here
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if reason := why_torch_only(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
            self._place.denoiser.pass_over(reason)
            return torch_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return offer(self._place, *as_autocast_would(query, key, value, attn_mask), is_causal, scale, False)[0]
