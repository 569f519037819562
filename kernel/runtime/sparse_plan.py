"""The scratch memory and the grids of the launches that choose a sparse call's tiles."""

from __future__ import annotations

from ..contract.structs import (
    MISSED_BYTES,
    SAMPLED_KEYS,
    SEEN_BYTES,
    STRETCH,
    SURVEY_THREADS,
    TILE_VALUES_BYTES,
)
from ..contract.tiles import Tiles, ceil_div


def scratch_parts(tiles: Tiles, group: int, query_blocks: int, key_tiles: int) -> dict[str, int]:
    """Bytes for each key head. Parts with wider entries come first, so that all are aligned."""
    items = group * query_blocks
    samples = items * tiles.block_m // STRETCH
    return {
        "logits": key_tiles * tiles.tile_logits_bytes,
        "values": key_tiles * TILE_VALUES_BYTES,
        "missed": group * key_tiles * MISSED_BYTES,
        "masses": 2 * samples * key_tiles,
        "seen": SEEN_BYTES * items * key_tiles,
        "worths": 4 * items,
        "draws": 4 * items * key_tiles,
        "counts": 4 * items,
        "totals": 4 * group,
        "queue": 4 * (items + 1),
        "picks": samples,
    }


def blocks(tiles: Tiles, key_heads: int, group: int, query_blocks: int, key_tiles: int) -> dict[str, int]:
    """Of each launch, in order."""
    heads, samples, warps = key_heads * group, query_blocks * tiles.block_m // STRETCH, SURVEY_THREADS // 32
    return {
        "pool": key_heads * key_tiles,
        "pick": heads * samples // warps,
        "sample": heads * ceil_div(samples, tiles.sampled_rows) * ceil_div(key_tiles * tiles.block_n, SAMPLED_KEYS),
    } | dict.fromkeys(("weigh", "spread", "draw", "order"), ceil_div(heads * query_blocks, warps))
