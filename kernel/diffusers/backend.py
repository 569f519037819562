"""Our entry in diffusers' registry of attention backends, through which its context parallelism reaches the kernel."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from ..calls.sdpa import as_autocast_would, why_torch_only
from .offer import OPERATOR
from .patch import Place

NAME = "int8"


def require_compatible(processor: Any) -> None:
    chosen = getattr(processor, "_attention_backend", None) or "native"
    if "native" not in chosen and chosen != NAME:
        raise ValueError('The model is on another attention backend. Call set_attention_backend("native") first.')


def register(place: Place) -> None:
    """Calls that no `enable` takes over go to `place`."""
    try:
        from diffusers import ModelMixin
        from diffusers.models.attention_dispatch import (
            AttentionBackendName,
            _AttentionBackendRegistry,
            _native_attention,
            _templated_context_parallel_attention,
        )
    except ImportError as error:
        raise ValueError(f"The backend is for diffusers 0.36 to 0.43. Use `enable` here ({error}).") from error

    def on_this_rank(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout_p: float,
        causal: bool,
        scale: float | None,
        enable_gqa: bool,
        return_lse: bool,
        _save_ctx: bool = False,
        _parallel_config: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Diffusers' layout is [batch, tokens, heads, dim], and [batch, tokens, heads] for the log-sum-exp."""
        if return_lse and (mask is not None or causal or enable_gqa):
            raise ValueError(
                "Ring attention takes no mask, since diffusers would apply one rank's mask to every rank's keys. "
                "Use ulysses_degree instead. Calls for a log-sum-exp cannot be causal or grouped either."
            )
        tensors = as_autocast_would(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask)
        results = [result.transpose(1, 2) for result in OPERATOR(place.handle, *tensors, causal, scale, return_lse)]
        return (results[0], results[1]) if return_lse else results[0]

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if attn_mask is not None and attn_mask.shape == key.shape[:2]:
            attn_mask = attn_mask[:, None, None]  # diffusers' form of a padding mask
        call = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if why_torch_only(q, k, v, attn_mask, dropout_p, is_causal, enable_gqa):
            return _native_attention(*call, _parallel_config)
        if _parallel_config is None:
            return on_this_rank(None, *call)
        return _templated_context_parallel_attention(
            *call, forward_op=on_this_rank, backward_op=None, _parallel_config=_parallel_config
        )

    _AttentionBackendRegistry.register(_member(AttentionBackendName), supports_context_parallel=True)(attention)
    if "set_active_backend" in ModelMixin.set_attention_backend.__code__.co_names:
        ModelMixin.set_attention_backend = _for_one_model(ModelMixin.set_attention_backend, _AttentionBackendRegistry)


def _for_one_model(choose: Any, registry: Any) -> Any:
    """Diffusers 0.37 to 0.42 make one model's choice every model's default, which no reset undoes."""

    @functools.wraps(choose)
    def set_attention_backend(model: Any, backend: str) -> None:
        default = registry._active_backend
        choose(model, backend)
        if backend.lower() == NAME:
            registry._active_backend = default

    return set_attention_backend


def _member(names: Any) -> Any:
    """`set_attention_backend` takes only members of an enumeration, to which diffusers offers no way to add."""
    key = NAME.upper()
    if key not in names.__members__:
        member: Any = str.__new__(names, NAME)
        member._name_, member._value_ = key, NAME
        names._member_map_[key] = names._value2member_map_[NAME] = member
        names._member_names_.append(key)
    return names[key]
