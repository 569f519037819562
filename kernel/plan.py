"""The launches of one call, worked out once per shape."""

from __future__ import annotations

import math
import struct
from threading import get_ident

import torch
from torch import Tensor

from . import masks
from .cards import Card
from .config import QUERY_TILE, ceil_div, heads_per_launch
from .errors import AttentionError
from .jit.driver import Function, Launches
from .quantization import logit_unit
from .stages import STAGES, mark, recording
from .variants import MASK_CODES, Variant

# As in layout.cuh.
_BUFFERS = struct.Struct("<8Qf4x")
_PROBLEM = struct.Struct("<22q9i2f4x")

MAX_TOKENS = 2**30
MAX_BLOCKS = 2**31 - 1


def check_limits(q: Tensor, k: Tensor) -> None:
    """The kernels count tokens, heads and blocks in 32 bits."""
    batch, heads, queries, _ = q.shape
    for name, what, count, limit in (
        ("q", "queries for one key head", heads // k.shape[1] * queries, MAX_TOKENS),
        ("k", "keys", k.shape[2], MAX_TOKENS),
        ("q", "blocks to launch", batch * heads * (ceil_div(queries, 32) + ceil_div(k.shape[2], 16) + 24), MAX_BLOCKS),
    ):
        if count > limit:
            raise AttentionError(f"{name} gives {count} {what}; the limit is {limit}", name)


def _strides(tensor: Tensor | None) -> list[int]:
    """The stride of an axis of size 1 means nothing, and 0 broadcasts it."""
    if tensor is None:
        return [0] * 4
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def is_aligned(*tensors: Tensor) -> bool:
    """Whether every row can be read in 16-byte vectors."""
    return all(
        t.stride(3) == 1 and t.data_ptr() % 16 == 0 and not any(n % 8 for n in (t.shape[3], *_strides(t)[:3]))
        for t in tensors
    )


class Plan:
    """Serves every call with these shapes, strides and options. Masks come from `masks.for_kernel`."""

    def __init__(
        self, card: Card, variant: Variant, q: Tensor, k: Tensor, v: Tensor, mask: masks.KernelMasks, scale: float
    ) -> None:
        tiles, kernels = variant.tiles, card.load(variant)
        batch, heads, queries, dim = q.shape
        kv_heads, keys = k.shape[1:3]
        group = heads // kv_heads
        query_blocks = ceil_div(queries, tiles.block_m)
        query_tiles, key_tiles = query_blocks * tiles.block_m // QUERY_TILE, ceil_div(keys, tiles.block_n)
        query_bytes, key_bytes = group * query_tiles * tiles.query_tile_bytes, key_tiles * tiles.key_tile_bytes
        resident = card.multiprocessors * tiles.blocks_per_sm
        per_launch = heads_per_launch(
            batch * kv_heads, query_bytes + key_bytes, 2 * q.numel(), group * query_blocks, resident, keys
        )
        query_tiles_at = per_launch * tiles.head_bytes
        key_tiles_at = query_tiles_at + per_launch * query_bytes

        self._card, self._device_index = card, card.device.index
        self._scratch_bytes = key_tiles_at + per_launch * key_bytes
        self._out = (q.shape, (queries * heads * dim, dim, heads * dim, 1))
        self._steps: list[tuple[Function, int, bytes]] = []
        self._launches: dict[tuple[int, int], Launches] = {}  # per thread and stream
        strides = [stride for tensor in (q, k, v, mask.entries, mask.keys) for stride in _strides(tensor)]
        quantize_jobs = 2 * key_tiles + group * ceil_div(query_tiles * QUERY_TILE, tiles.block_n)
        for first in range(0, batch * kv_heads, per_launch):
            count = min(per_launch, batch * kv_heads - first)
            problem = _PROBLEM.pack(
                *strides,
                *(query_tiles_at, key_tiles_at),
                *(kv_heads, group, queries, keys),
                *(query_tiles, key_tiles, first, count),
                MASK_CODES[None if mask.keys is None else mask.keys.dtype],
                *(logit_unit(scale, tiles.qk_dim), math.copysign(1, scale)),
            )
            items = count * group * query_blocks
            self._steps += [
                (kernels.statistics, count * 3 * tiles.qk_dim // 32, problem),
                (kernels.quantize, count * quantize_jobs, problem),
                # Resident blocks can share an item, down to one tile of queries each.
                (kernels.attend, min(count * group * query_tiles, resident) if tiles.wgmma else items, problem),
            ]

    def run(self, q: Tensor, k: Tensor, v: Tensor, mask: masks.KernelMasks, k_range: float | Tensor | None) -> Tensor:
        # The public call builds a Stream object, which takes longer than a launch.
        place = (get_ident(), torch._C._cuda_getCurrentRawStream(self._device_index))
        launches = self._launches.get(place)
        if launches is None:
            launches = self._launches[place] = Launches(self._card.context, place[1], _BUFFERS.size, self._steps)
        out = q.new_empty_strided(*self._out)
        scratch = q.new_empty(self._scratch_bytes // 2)
        range_at, range_value = (k_range.data_ptr(), 1.0) if isinstance(k_range, Tensor) else (0, k_range or 1.0)
        tensors_at = (q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr())
        _BUFFERS.pack_into(launches.shared, 0, *tensors_at, *mask.addresses, range_at, scratch.data_ptr(), range_value)
        if recording.stages is None:
            launches.run()
            return out
        for step in range(len(self._steps)):
            start = mark(q.device)
            launches.run(slice(step, step + 1))
            recording.stages.append((STAGES[step % len(STAGES)], start, mark(q.device)))
        return out
