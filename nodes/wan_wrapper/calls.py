"""Stands in for the one function through which the pack's model reaches each of its attention backends."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ...kernel.calls.sdpa import as_autocast_would
from ...kernel.policy import EXACT_BACKEND, Call, Declined
from ..sampling.hook import TAKEN
from ..sampling.layers import Cursor

Attention = Callable[..., Tensor]  # of q, k and v as [batch, tokens, heads, dim]

# The values of attention_mode that compute plain attention. The second kind leaves out the keys beyond `k_lens`.
PLAIN = {"sdpa", "comfy", "sageattn", "sageattn_compiled", "sageattn_3"}
PADDED = {"flash_attn_2", "flash_attn_3", "sageattn_varlen"}
KNOWN_ARGUMENTS = {"attention_mode", "heads", "k_lens", "frame_tokens", "transformer_options"}

_cursor: ContextVar[Cursor | None] = ContextVar("cursor", default=None)


def has_attention_function(network: nn.Module) -> bool:
    return callable(getattr(sys.modules[type(network).__module__], "attention", None))


@contextmanager
def bringing_calls(network: nn.Module, cursor: Cursor) -> Iterator[None]:
    """For one model call, in this thread."""
    names = vars(sys.modules[type(network).__module__])
    stock, outer = names["attention"], _cursor.set(cursor)
    names["attention"] = _stand_in(stock)
    try:
        yield
    finally:
        names["attention"] = stock
        _cursor.reset(outer)


@functools.cache  # a new function would have compiled blocks compile again
def _stand_in(stock: Attention) -> Any:
    @torch.compiler.disable  # a trace would freeze the policy's decisions
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        cursor = _cursor.get()
        if cursor is None:
            return stock(*args, **kwargs)
        return cursor.through_hook(functools.partial(_offer, cursor, stock), args, kwargs)

    return attention


def _offer(cursor: Cursor, stock: Attention, /, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mode, lengths = kwargs.get("attention_mode", "sdpa"), kwargs.get("k_lens")
    backend = EXACT_BACKEND if mode == "sdpa" else mode
    query, key, value = (tensor.transpose(1, 2).to(q.dtype) for tensor in (q, k, v))
    call = Call(*as_autocast_would(query, key, value, None))
    if args or kwargs.keys() - KNOWN_ARGUMENTS:
        cursor.listener.tally.declined("unknown argument", call.shape, backend)
    elif mode not in PLAIN | PADDED or (mode in PADDED and lengths is not None and lengths.min() < k.shape[1]):
        cursor.listener.tally.declined(TAKEN, call.shape, backend)
    elif not isinstance(answer := cursor.attend(call, backend), Declined) or answer.exact:
        result = stock(q, k, v) if isinstance(answer, Declined) else answer.transpose(1, 2).contiguous()
        return result.flatten(2) if mode == "comfy" else result
    return stock(q, k, v, *args, **kwargs)
