"""ComfyUI's layouts of an attention call, turned into the kernel's and back."""

from typing import NamedTuple

from torch import Tensor

from .tally import Shape


class Call(NamedTuple):
    """Views of shape [batch, heads, tokens, dim], and a mask that broadcasts over the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float | None

    def rows(self, rows: slice) -> "Call":
        """The same call for some of its queries."""
        mask = self.mask
        if mask is not None and is_dense(mask):
            mask = mask[..., rows, :].contiguous()
        return Call(self.q[:, :, rows], self.k, self.v, mask, self.scale)


def is_dense(mask: Tensor | None) -> bool:
    return mask is not None and mask.ndim > 1 and mask.shape[-2] > 1


def call_shape(q: Tensor, k: Tensor, v: Tensor, heads: int, heads_split: bool, grouped: bool) -> Shape | None:
    """The call's sizes, or None for a layout that ComfyUI is not known to send."""
    if heads_split:
        if q.ndim == k.ndim == v.ndim == 4:
            return q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.shape[3]
        return None
    if q.ndim != 3 or not 0 < heads <= q.shape[2] or q.shape[2] % heads:
        return None
    dim = q.shape[2] // heads
    for tensor in (k, v):
        # SD3.5 sends V as [batch, tokens, heads, dim] beside a flat Q and K.
        if tensor.ndim != 3 and tensor.shape[3:] != (dim,):
            return None
        width = tensor.shape[2:].numel()
        if width % dim or (width != q.shape[2] and not grouped):
            return None
    return q.shape[0], heads, q.shape[1], k.shape[1], dim


def split_heads(tensor: Tensor, dim: int) -> Tensor:
    return (tensor.unflatten(2, (-1, dim)) if tensor.ndim == 3 else tensor).transpose(1, 2)


def make_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, dim: int, heads_split: bool
) -> Call:
    if not heads_split:
        q, k, v = split_heads(q, dim), split_heads(k, dim), split_heads(v, dim)
    if mask is not None and mask.ndim == 3:
        mask = mask.unsqueeze(1)  # ComfyUI's first axis is the batch
    return Call(q, k, v, mask, scale)
