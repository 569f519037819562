"""Measures attention error on a sample of query rows, on the device and without waiting for it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from ... import kernel
from .call import Call

ROWS = 32
MAX_HELD_BYTES = 32 << 20


def sample_rows(queries: int, count: int, turn: int = 0) -> slice:
    """Up to `count` evenly spaced rows, as a slice because that needs no copy. Turn 0 includes the last row."""
    if queries <= count:
        return slice(None)
    stride = (queries - 1) // (count - 1)
    if stride > 2 and stride % 2 == 0:
        stride -= 1  # an even stride can stay in one column of the image
    span = stride * (count - 1) + 1
    start = (-1 - 7 * turn) % (queries - span + 1)
    return slice(start, start + span, stride)


def unquantized(call: Call) -> Tensor:
    """Attention for a few rows. A GPU keeps to 16 bits: fp32 copies of K and V would cost more than the call itself."""
    q, k, v, mask, scale = call
    if not q.is_cuda or (mask is not None and mask.dtype not in (torch.bool, q.dtype)):
        return kernel.exact_attention(q, k, v, mask, scale=scale).to(q.dtype)
    grouped = k.shape[1] != q.shape[1]
    if q.shape[3] % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, mask, 0.0, False, grouped)):
        # Of SDPA's backends only this one spreads a few rows over the whole card, by splitting the keys.
        # Choosing it through sdpa_kernel would change the setting for the other GPUs' threads too.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)


def worst_head(result: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """For [..., batch, heads, rows, dim]: the largest relative L2 error of a head, and the largest exact norm."""
    error = torch.linalg.vector_norm(result - exact, dim=(-2, -1), dtype=torch.float32)
    size = torch.linalg.vector_norm(exact, dim=(-2, -1), dtype=torch.float32)
    return (error / size.clamp_min(1e-30)).amax((-2, -1)), size.amax((-2, -1))


def _stack(tensors: tuple[Tensor, ...]) -> Tensor:
    """torch.stack in one launch, which it only manages for contiguous tensors; ours are token-major."""
    return torch.cat([t.transpose(1, 2) for t in tensors]).transpose(1, 2).unflatten(0, (len(tensors), -1))


class Reading(NamedTuple):
    error: float
    exact_size: float  # not finite when the call's inputs were already spoiled


class Probes:
    """The probes of one model call. Small launches are what a probe costs, so layers are compared in batches."""

    def __init__(self) -> None:
        self._held: dict[tuple, list[tuple[Any, Tensor, Tensor]]] = {}
        self._held_bytes = 0
        self._keys: list[Any] = []
        self._figures: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._held or self._keys)

    def add(self, key: Any, call: Call, result: Tensor, turn: int) -> None:
        rows = sample_rows(result.shape[2], ROWS, turn)
        exact = unquantized(call.rows(rows))
        # A copy, since the model may overwrite the result and should be able to free it.
        sample = result[:, :, rows].clone()
        self._held.setdefault((exact.shape, exact.dtype, exact.device), []).append((key, sample, exact))
        self._held_bytes += 2 * exact.nbytes
        if self._held_bytes > MAX_HELD_BYTES:
            self._compare()

    def read(self, output: Tensor) -> tuple[list[tuple[Any, Reading]], float]:
        """Every probe's reading and the sum of the model's output, in one wait for the device."""
        self._compare()
        figures = [part.flatten().to(output.device) for part in self._figures]
        *pairs, total = torch.cat([*figures, output.sum(dtype=torch.float32).view(1)]).tolist()
        return list(zip(self._keys, map(Reading, pairs[::2], pairs[1::2]), strict=True)), total

    def _compare(self) -> None:
        for group in self._held.values():
            keys, samples, exacts = zip(*group, strict=True)
            self._keys += keys
            self._figures.append(torch.stack(worst_head(_stack(samples), _stack(exacts)), dim=1))
        self._held, self._held_bytes = {}, 0
