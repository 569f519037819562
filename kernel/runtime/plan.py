"""The launches of one call, worked out once per shape."""

from __future__ import annotations

import math
from itertools import accumulate
from threading import get_ident
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import masks
from ..contract.errors import AttentionError
from ..contract.sparsity import Sparsity
from ..contract.structs import BUFFERS, PROBLEM, QUERY_TILE, type_code
from ..contract.tiles import ceil_div, heads_per_launch, sparse_heads_per_launch
from ..jit.driver import Function, Launches
from ..reference.quantize import logit_unit
from . import sparse_plan
from .cards import Card
from .stages import mark, recording
from .variants import Variant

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


def _strides(tensor: Tensor | None, backwards: int | None = None) -> list[int]:
    """The four strides, and the offset of the first element where the axis `backwards` is read from its end."""
    if tensor is None:
        return [0] * 5
    # The stride of an axis of size 1 means nothing, and 0 broadcasts it.
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    if backwards is None:
        return [*strides, 0]
    strides[backwards] *= -1
    return [*strides, (1 - tensor.shape[backwards]) * strides[backwards]]


def is_aligned(*tensors: Tensor) -> bool:
    """Whether every row can be read in 16-byte vectors."""
    return all(
        t.stride(3) == 1 and t.data_ptr() % 16 == 0 and not any(n % 8 for n in (t.shape[3], *_strides(t)[:3]))
        for t in tensors
    )


class Extras(NamedTuple):
    """What a call brings beside its inputs and mask. The kernels fill `lse` and `density`."""

    k_range: float | Tensor | None = None
    lse: Tensor | None = None
    density: Tensor | None = None
    sparsity: Sparsity = Sparsity(0.0)


class Plan:
    """Serves every call with these shapes, strides and options. Masks come from `masks.for_kernel`."""

    def __init__(
        self,
        card: Card,
        variant: Variant,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: masks.KernelMasks,
        scale: float,
        text_last: bool = False,
    ) -> None:
        tiles, kernels = variant.tiles, card.load(variant)
        batch, heads, queries, dim = q.shape
        kv_heads, keys = k.shape[1:3]
        group = heads // kv_heads
        query_blocks = ceil_div(queries, tiles.block_m)
        query_tiles, key_tiles = query_blocks * tiles.block_m // QUERY_TILE, ceil_div(keys, tiles.block_n)
        items = group * query_blocks
        resident = card.multiprocessors * tiles.blocks_per_sm

        backwards = masks.runs_backwards(variant.dense_mask, variant.causal, text_last)
        token_axis, key_axis = (2, 3) if backwards else (None, None)

        # The parts of the scratch memory, in bytes for each key head.
        parts = {
            "heads": tiles.head_bytes,
            "query_tiles": group * query_tiles * tiles.query_tile_bytes,
            "key_tiles": key_tiles * tiles.key_tile_bytes,
        }
        for name, size in sparse_plan.scratch_parts(tiles, group, query_blocks, key_tiles).items():
            parts[name] = variant.sparse * size
        sizes = (batch * kv_heads, sum(parts.values()), q.element_size() * q.numel())
        if variant.sparse:
            per_launch = sparse_heads_per_launch(*sizes)
        else:
            per_launch = heads_per_launch(*sizes, items, resident, keys)
        *starts, scratch_bytes = accumulate((per_launch * size for size in parts.values()), initial=0)

        def blocks(count: int) -> dict[str, int]:
            """Of each launch for `count` key heads, in order."""
            stages = {
                "statistics": count * 3 * tiles.qk_dim // 32,
                "quantize": count * (2 * key_tiles + group * ceil_div(query_tiles * QUERY_TILE, tiles.block_n)),
            }
            if variant.sparse:
                stages |= sparse_plan.blocks(tiles, count, group, query_blocks, key_tiles)
            # Resident blocks can share a dense item, down to one tile of queries each.
            jobs = count * (group * query_tiles if tiles.wgmma and not variant.sparse else items)
            return stages | {"attention": min(jobs, resident) if tiles.wgmma else jobs}

        self._card, self._device_index = card, card.device.index
        self._scratch_elements = ceil_div(scratch_bytes, q.element_size())
        self._out = (q.shape, (queries * heads * dim, dim, heads * dim, 1))
        self._stages: list[str] = []
        self._steps: list[tuple[Function, int, bytes]] = []
        self._launches: dict[tuple[int, int], Launches] = {}  # per thread and stream
        for first in range(0, batch * kv_heads, per_launch):
            count = min(per_launch, batch * kv_heads - first)
            problem = PROBLEM.pack(
                input=[stride for tensor in (q, k, v) for stride in _strides(tensor, token_axis)],
                mask=_strides(mask.entries, key_axis),
                key_mask=_strides(mask.keys, key_axis),
                first_row=queries - 1 if backwards else 0,
                row_step=-1 if backwards else 1,
                key_mask_type=type_code(None if mask.keys is None else mask.keys.dtype),
                **{f"{name}_at": start for name, start in zip(parts, starts, strict=True)},
                **{"kv_heads": kv_heads, "group": group, "queries": queries, "keys": keys},
                **{"query_tiles": query_tiles, "key_tiles": key_tiles, "first_head": first, "head_count": count},
                **{"scale": scale, "logit_unit": logit_unit(scale, tiles.qk_dim), "q_sign": math.copysign(1, scale)},
            )
            for stage, grid in blocks(count).items():
                self._stages.append(stage)
                self._steps.append((kernels[stage], grid, problem))

    def run(self, q: Tensor, k: Tensor, v: Tensor, mask: masks.KernelMasks, extras: Extras) -> Tensor:
        # The public call builds a Stream object, which takes longer than a launch.
        place = (get_ident(), torch._C._cuda_getCurrentRawStream(self._device_index))
        launches = self._launches.get(place)
        if launches is None:
            launches = self._launches[place] = Launches(self._card.context, place[1], BUFFERS.packer.size, self._steps)
        out = q.new_empty_strided(*self._out)
        scratch = q.new_empty(self._scratch_elements)
        k_range, lse, density, (tolerance, fixed_density, seed, step) = extras
        range_at, range_value = (k_range.data_ptr(), 1.0) if isinstance(k_range, Tensor) else (0, k_range or 1.0)
        # By position, in the order of structs.BUFFERS: names would add to every call's host time.
        BUFFERS.packer.pack_into(
            launches.shared,
            0,
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), *mask.addresses, range_at, out.data_ptr()),
            *(0 if lse is None else lse.data_ptr(), 0 if density is None else density.data_ptr(), scratch.data_ptr()),
            *(seed, step % 2**32, range_value, tolerance, fixed_density or 0.0),
        )
        if recording.stages is None:
            launches.run()
            return out
        for index, stage in enumerate(self._stages):
            start = mark(q.device)
            launches.run(slice(index, index + 1))
            recording.stages.append((stage, start, mark(q.device)))
        return out
