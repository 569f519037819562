"""INT8 attention for a diffusers pipeline: `enable(pipeline)` and `disable(pipeline)`.

The model keeps its own processors. Diffusers' default attention backend and Sana's cross-attention both end in
torch's scaled_dot_product_attention, and that call is taken over while one of the attention modules runs.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .cards import kernel_name
from .config import PRECISIONS
from .dispatch import attention
from .errors import AttentionError, KernelUnavailable
from .reference import reference_attention
from .speed_rule import is_faster

__all__ = ["Patch", "disable", "enable"]

ENGINES = ("auto", "reference")

logger = logging.getLogger("int8_attention")


def enable(
    pipeline: Any,
    *,
    precision: str = "fast",
    timestep_scales: Sequence[float] | Tensor | None = None,
    min_tokens: int = 0,
    engine: str = "auto",
) -> Patch:
    """Put a pipeline's transformer, or a bare transformer, on INT8 attention. A second call replaces the first.

    `timestep_scales` multiply the range that K is quantized to, and are spread evenly over the scheduler's steps.
    Calls with fewer than `min_tokens` queries or keys are declined; 0 declines those where stock attention is faster.
    The "reference" engine does the kernel's arithmetic in plain torch, on any device.
    """
    transformer = _transformer(pipeline)
    modules = [module for module in transformer.modules() if hasattr(module, "processor")]
    if not modules:
        raise ValueError(f"{type(transformer).__name__} has no diffusers attention modules.")
    if any("native" not in (getattr(module.processor, "_attention_backend", None) or "native") for module in modules):
        raise ValueError('The transformer is on another attention backend. Call set_attention_backend("native") first.')
    for name, value, allowed in (("precision", precision, PRECISIONS), ("engine", engine, ENGINES)):
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}, and must be one of {', '.join(allowed)}.")
    patch = Patch(precision, _Schedule(pipeline, timestep_scales), min_tokens, engine)
    disable(transformer)
    transformer._int8_forwards = [_Forward(module, patch) for module in modules]
    return patch


def disable(pipeline: Any) -> None:
    """Undo `enable`, so that results are the stock ones again, bit for bit."""
    for forward in vars(_transformer(pipeline)).pop("_int8_forwards", ()):
        forward.remove()


class Patch:
    """Decides who runs each attention call. `int8_calls` and `declined` (calls by reason) say what happened."""

    def __init__(self, precision: str, schedule: _Schedule, min_tokens: int, engine: str) -> None:
        self.int8_calls = 0
        self.declined: Counter[str] = Counter()
        self._precision = precision
        self._schedule = schedule
        self._min_tokens = min_tokens
        self._engine = engine

    @torch.compiler.disable  # Traced, the counters and the step's scale would be frozen or recompiled at every step.
    def _attend(self, stock: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        try:
            output = self._int8(*args, **kwargs)
        except (_Declined, AttentionError) as error:
            if isinstance(error, KernelUnavailable) and str(error) not in self.declined:
                logger.warning("INT8 attention is using stock attention: %s", error)
            self.declined[str(error)] += 1
        else:
            self.int8_calls += 1
            return output
        return stock(*args, **kwargs)

    def _int8(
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
        if dropout_p or (torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))):
            raise _Declined("needs gradients or dropout")
        if query.ndim != 4:
            raise _Declined("not four-dimensional")
        batch, heads, queries, head_dim = query.shape
        keys = key.shape[-2]
        if min(queries, keys) < self._min_tokens:
            raise _Declined("below min_tokens")
        if self._engine == "auto":
            kernel_name(query.device)
            dense_mask = attn_mask is not None and attn_mask.ndim > 1 and attn_mask.shape[-2] > 1
            sizes = (batch, heads, queries, keys, head_dim)
            if not self._min_tokens and not is_faster(query.device, *sizes, self._precision, dense_mask):
                raise _Declined("stock attention is faster")
        run = attention if self._engine == "auto" else reference_attention
        k_range = self._schedule.current()
        return run(
            query, key, value, attn_mask, scale=scale, causal=is_causal, precision=self._precision, k_range=k_range
        )


class _Declined(Exception):
    pass


class _Schedule:
    def __init__(self, pipeline: Any, scales: Sequence[float] | Tensor | None) -> None:
        self._pipeline = pipeline
        self._scales = [] if scales is None else [float(scale) for scale in scales]
        for index, scale in enumerate(self._scales):
            if not 0 < scale < math.inf:
                raise ValueError(f"timestep_scales[{index}] is {scale}, and must be positive and finite.")
        if self._scales and not hasattr(getattr(pipeline, "scheduler", None), "step_index"):
            raise ValueError(
                "timestep_scales need a pipeline whose scheduler has a step_index, as Flux's and Sana's do."
            )

    def current(self) -> float | None:
        """Reads only the scheduler's Python integers: its timesteps are on the GPU, and reading one would wait."""
        if not self._scales:
            return None
        scheduler = self._pipeline.scheduler
        step = scheduler.step_index
        if step is None:
            step = getattr(scheduler, "begin_index", None) or 0
        return self._scales[min(step * len(self._scales) // len(scheduler.timesteps), len(self._scales) - 1)]


class _Intercept(TorchFunctionMode):
    def __init__(self, patch: Patch) -> None:
        super().__init__()
        self._patch = patch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return self._patch._attend(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class _Forward:
    """Stands in for one attention module's `forward`. Torch's hooks would leave the interception on after Ctrl+C."""

    def __init__(self, module: torch.nn.Module, patch: Patch) -> None:
        self._module = module
        self._patch: Patch | None = patch
        self._inner = module.forward
        self._was_wrapped = "forward" in vars(module)
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._patch is None:
            return self._inner(*args, **kwargs)
        with _Intercept(self._patch):
            return self._inner(*args, **kwargs)

    def remove(self) -> None:
        # Offloading and caching hooks may have wrapped this one since. Then it stays, and only passes calls on.
        self._patch = None
        if self._module.forward is self:
            del self._module.forward
            if self._was_wrapped:
                self._module.forward = self._inner


def _transformer(pipeline: Any) -> Any:
    transformer = pipeline if isinstance(pipeline, torch.nn.Module) else getattr(pipeline, "transformer", None)
    if not isinstance(transformer, torch.nn.Module):
        raise ValueError(f"{type(pipeline).__name__} is neither a transformer nor a pipeline that has one.")
    return transformer
