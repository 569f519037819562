"""ComfyUI's forms of an attention call, turned into the kernel's and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernel.policy import Call, Shape

KEYWORDS = frozenset(("transformer_options", "_inside_attn_wrapper", "scale", "enable_gqa", "low_precision_attention"))


class Request(NamedTuple):
    """A call whose meaning is known."""

    call: Call
    keeps_heads: bool
    containers: tuple[Any, ...]

    @property
    def shape(self) -> Shape | None:
        return self.call.shape

    def deliver(self, result: Tensor) -> Tensor:
        """Does what a backend does last: empties the containers, and lays the result out as the model expects."""
        for container in self.containers:
            container.take()
        return result if self.keeps_heads else result.transpose(1, 2).flatten(2)


class Unknown(NamedTuple):
    """A call that may mean something else than attention as we know it, so that running it could spoil the picture."""

    reason: str
    shape: Shape | None = None


def read_call(
    q: Any = None,
    k: Any = None,
    v: Any = None,
    heads: Any = None,
    mask: Any = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *unknown: Any,
    **keywords: Any,
) -> Request | Unknown:
    """Takes the arguments of ComfyUI's attention functions. It leaves containers full."""
    containers = () if isinstance(q, Tensor) or not hasattr(q, "peek") else (q, k, v)
    if containers:
        q, k, v = q.peek(), k.peek(), v.peek()
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if unknown or not (tensors and isinstance(heads, int) and (mask is None or isinstance(mask, Tensor))):
        return Unknown("unknown form of call")
    if not skip_reshape:
        if not _is_flat(q, k, v, heads, keywords.get("enable_gqa", False)):
            return Unknown("unknown tensor layout")
        dim = q.shape[2] // heads
        q, k, v = _split_heads(q, dim), _split_heads(k, dim), _split_heads(v, dim)
    if mask is not None and mask.ndim == 3:
        mask = mask.unsqueeze(1)  # ComfyUI's first axis is the batch
    wants_exact, wants_float32 = not keywords.get("low_precision_attention", True), attn_precision is torch.float32
    call = Call(q, k, v, mask, keywords.get("scale"), wants_exact=wants_exact, wants_float32=wants_float32)
    if not KEYWORDS.issuperset(keywords):
        return Unknown(f"unknown argument {min(keywords.keys() - KEYWORDS)}", call.shape)
    return Request(call, skip_output_reshape, containers)


def _is_flat(q: Tensor, k: Tensor, v: Tensor, heads: int, grouped: bool) -> bool:
    if q.ndim != 3 or not 0 < heads <= (width := q.shape[2]) or width % heads:
        return False
    dim = width // heads
    for tail in (k.shape[2:], v.shape[2:]):
        # SD3.5 sends V as [batch, tokens, heads, dim] beside a flat Q and K.
        if not tail or tail[1:] not in ((), (dim,)) or tail.numel() % dim or (tail.numel() != width and not grouped):
            return False
    return True


def _split_heads(tensor: Tensor, dim: int) -> Tensor:
    return (torch.unflatten(tensor, 2, (-1, dim)) if tensor.ndim == 3 else tensor).transpose(1, 2)
