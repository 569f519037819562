"""Masks in one form, and which keys they leave alive."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .structs import MASKED_BELOW
from .tiles import round_up

_ABSORBING = -1e20


def compact(mask: Tensor) -> Tensor:
    """A view with four axes, in which every broadcast axis has size 1."""
    mask = mask[(None,) * (4 - mask.dim())]
    if 0 in mask.stride():
        mask = mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())]
    return mask


def without_future_keys(
    k: Tensor, v: Tensor, mask: Tensor | None, queries: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views without the keys that no query of a causal call reaches."""
    return k[:, :, :queries], v[:, :, :queries], None if mask is None else compact(mask)[..., :queries]


def is_dense(mask: Tensor, group: int, causal: bool) -> bool:
    """Whether the queries that share a key head (`group` heads do) can weigh a compact mask differently."""
    return mask.shape[2] > 1 or (group > 1 and mask.shape[1] > 1) or (causal and mask.dtype != torch.bool)


def runs_dense(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """`is_dense` for a call's own tensors."""
    return mask is not None and is_dense(compact(mask), q.shape[1] // max(k.shape[1], 1), causal)


def runs_backwards(dense_mask: bool, causal: bool, text_last: bool) -> bool:
    """Whether tokens are counted from the last one. Behind prompts of any length, a video then has the same tiles."""
    return not (dense_mask or causal or text_last)


def live_keys(mask: Tensor, group: int, causal: bool) -> Tensor:
    """True where some query attends to the key: [batch or 1, key heads or 1, 1, keys or 1] from a compact mask."""
    if mask.dtype != torch.bool:
        # A causal row may end at any key, so only earlier entries can outweigh one.
        largest = mask.cummax(3).values if causal else mask.amax(3, keepdim=True)
        threshold = (largest - MASKED_BELOW).clamp(min=torch.finfo(mask.dtype).min)
        if (uniform := _uniform_rows(mask, causal)) is not None:
            threshold = threshold.masked_fill(uniform, torch.inf)
        mask = mask >= threshold
    live = mask.any(2, keepdim=True)
    return live.unflatten(1, (-1, group)).any(2) if live.shape[1] > 1 else live


def _uniform_rows(mask: Tensor, causal: bool) -> Tensor | None:
    """The rows of a compact mask that repeat one entry so negative that it absorbs every score."""
    if causal or mask.shape[2] == 1 or mask.dtype not in (torch.bfloat16, torch.float32):
        return None
    low, high = mask.aminmax(dim=3, keepdim=True)
    return (low == high) & (high < _ABSORBING) & high.isfinite()


def fill_uniform_rows(out: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """SDPA gives those rows the mean of V. They get it here, so that padded keys need not stay alive for them."""
    uniform = None if mask is None else _uniform_rows(compact(mask), causal)
    if uniform is None:
        return out
    mean = v.mean(2, keepdim=True, dtype=torch.float32).to(out.dtype)
    group = out.shape[1] // v.shape[1]
    return torch.where(uniform, mean[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2), out, out=out)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
    return mask.to(dtype)


@dataclass(frozen=True)
class KernelMasks:
    """A mask as the kernels read it."""

    entries: Tensor | None = None  # for the main loop
    keys: Tensor | None = None  # for quantization: one row per key head, which says what is alive
    dense: bool = False
    addresses: tuple[int, int] = (0, 0)


NO_MASK = KernelMasks()


def for_kernel(mask: Tensor | None, group: int, causal: bool) -> KernelMasks:
    if mask is None:
        return NO_MASK
    entries = keys = compact(mask)
    dense = is_dense(entries, group, causal)
    if dense:
        keys, entries = live_keys(entries, group, causal), _in_whole_vectors(entries)
    return KernelMasks(entries, keys, dense, (entries.data_ptr(), keys.data_ptr()))


def _in_whole_vectors(mask: Tensor) -> Tensor:
    """The main loop reads eight entries at a time: a mask whose rows do not allow that is copied."""
    keys = mask.shape[3]
    odd_rows = any(size > 1 and stride % 8 for size, stride in zip(mask.shape[:3], mask.stride()[:3], strict=True))
    if keys % 8 == 0 and mask.stride(3) == 1 and not odd_rows and mask.data_ptr() % 16 == 0:
        return mask
    if keys == 1:
        return mask.expand(-1, -1, -1, 8).contiguous()[..., :1]
    padded = mask.new_zeros((*mask.shape[:3], round_up(keys, 8)))
    padded[..., :keys] = mask
    return padded
