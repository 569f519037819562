"""From architecture, head dim and precision to tiles and buffer sizes. Pure: no torch, no CUDA."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial

from .structs import MOST_SPARSE_TILES, QUERY_TILE, SKETCH_DIM, SURVEY_THREADS

PRECISIONS = ("fast", "accurate")
MAX_HEAD_DIM = 256

# The most shared memory that one block may ask for, in KiB.
SHARED_KIB = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "sm_121": 99,
}
TARGETS = tuple(SHARED_KIB)
# GeForce cards sum fp16 products in float32 at half the rate.
_GEFORCE = ("sm_75", "sm_86", "sm_89", "sm_120", "sm_121")


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def capability_of(target: str) -> int:
    return int(target.removeprefix("sm_"))


def target_for(capability: int) -> str | None:
    """The tuning for a card of compute capability `capability` (89 for 8.9), or None if it is too old."""
    if f"sm_{capability}" in SHARED_KIB:
        return f"sm_{capability}"
    if capability < 75:
        return None
    # Every other card has at least this one's shared memory and instructions.
    return "sm_86"


@dataclass(frozen=True)
class Format:
    """What decides a dense result's bits. CUDA's static assertions hold the structs to these byte counts."""

    head_dim: int
    fast: bool
    wgmma: bool = False
    block_n: int = 64  # keys per tile
    crude: bool = False  # half of the weights take a cheaper exponential
    half_sums: bool = False  # PV is summed in fp16 within a tile

    @property
    def qk_dim(self) -> int:
        return round_up(self.head_dim, 32)

    @property
    def v_dim(self) -> int:
        return round_up(self.head_dim, 16)

    @property
    def head_bytes(self) -> int:
        return 4 * (8 * self.qk_dim + SKETCH_DIM) + 128

    @property
    def query_tile_bytes(self) -> int:
        return QUERY_TILE * (self.qk_dim + self._seed_bytes + 4)

    @property
    def key_tile_bytes(self) -> int:
        scales = round_up(80 + self.block_n, 128)
        return self.block_n * (self.qk_dim + self._seed_bytes + self.v_dim * (1 if self.fast else 2)) + scales

    @property
    def tile_logits_bytes(self) -> int:
        return 4 * (self.block_n + 4)

    @property
    def sampled_rows(self) -> int:
        """Of one block of the survey. wgmma takes two sets through each tile of keys, or L2 would not keep up."""
        return SURVEY_THREADS * (2 if self.wgmma else 1)

    @property
    def _seed_bytes(self) -> int:
        return 16 if self.wgmma else 4

    def can_be_sparse(self, keys: int) -> bool:
        return self.qk_dim <= SURVEY_THREADS and 1 < ceil_div(keys, self.block_n) <= MOST_SPARSE_TILES


@dataclass(frozen=True, kw_only=True)
class Tiles(Format):
    """A format and the shape of its main loop. That decides only speed, and how many queries share a sparse draw."""

    target: str
    warps: int  # that compute; the wgmma loop adds a producer warpgroup
    slabs: int = 1  # 16-row slabs of queries per warp
    stages: int = 1
    overlap: bool = False  # a warpgroup starts the next tile's scores right behind this one's values
    blocks_per_sm: int = 1

    @property
    def name(self) -> str:
        return f"{self.target} {'wgmma' if self.wgmma else 'mma.sync'}"

    @property
    def block_m(self) -> int:
        return 16 * self.slabs * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128 * self.wgmma

    @property
    def shared_bytes(self) -> int:
        queries = self.block_m // QUERY_TILE * self.query_tile_bytes
        bookkeeping = 128
        return self.stages * self.key_tile_bytes + (2 if self.wgmma else 1) * (queries + bookkeeping)


class Room(IntEnum):
    """How many registers a call's masks take from the main loop."""

    NONE = 0
    SOME = 1
    MUCH = 2


def needs_room(has_mask: bool, dense_mask: bool, causal: bool) -> Room:
    return Room.MUCH if dense_mask or (has_mask and causal) else Room.SOME if has_mask or causal else Room.NONE


@cache
def choose_tiles(target: str, head_dim: int, precision: str, room: Room = Room.NONE) -> Tiles:
    """Tiles that fit the target's registers and shared memory.

    `room` is made with fewer rows per block or thread. It never changes the format.
    """
    fast = precision == "fast"
    tiling = partial(Tiles, head_dim, fast, target=target, half_sums=not fast and target in _GEFORCE)
    turing = target == "sm_75"  # its copies pass through registers
    # Past 128 channels the output takes too many registers for wgmma's tiles, or for two slabs.
    if target == "sm_90" and head_dim <= 128:
        # The smaller the head, the more of the time is softmax, and the more registers are free to hide it.
        warps = 8 if room == Room.MUCH else 16 if fast and head_dim <= 48 and room == Room.NONE else 12
        overlap = fast and 48 < head_dim <= 64 and room == Room.NONE
        deep = tiling(wgmma=True, crude=fast, warps=warps, overlap=overlap, block_n=128, stages=4)
        return deep if deep.shared_bytes <= 1024 * SHARED_KIB[target] else replace(deep, stages=3)
    # Small heads leave registers for a longer tile, which halves the work that is done once a tile.
    long = fast and head_dim <= 64 and not turing
    block_n = 128 if long else 32 if turing and head_dim > 128 else 64
    if room == Room.MUCH or head_dim > (80 if turing else 128):
        return tiling(warps=8, block_n=block_n)
    three_fit = head_dim <= 48 and not long and 80 <= capability_of(target) < 100
    # Blocks of fewer than 128 queries are as fast on Hopper, but would ask more of L2 than a GeForce card has.
    return tiling(warps=4, slabs=2, block_n=block_n, blocks_per_sm=3 if three_fit else 2)


def heads_per_launch(heads: int, head_bytes: int, q_bytes: int, head_blocks: int, resident: int, keys: int) -> int:
    """How many key heads share the scratch memory at a time.

    It stays within a quarter of Q's size, or 64 MiB, except where that would cost over 2% of the time.
    """

    def time(count: int) -> int:
        # In the time that a block takes per key: each wave of blocks takes all keys, and a round of launches 2000.
        rounds = [(heads // count, count), (heads % count > 0, heads % count)]
        return sum(repeats * (ceil_div(size * head_blocks, resident) * keys + 2000) for repeats, size in rounds)

    most = max(1, max(q_bytes // 4, 64 << 20) // head_bytes)
    while most < heads:
        best = min(range(most, most // 2, -1), key=time)
        if time(best) <= 1.02 * time(heads):
            return best
        most += max(1, most // 4)
    return heads


def sparse_heads_per_launch(heads: int, head_bytes: int, q_bytes: int) -> int:
    """The same for a sparse call, in even rounds. Each ends on a few long lists, so it gets half of Q, or 256 MiB."""
    most = max(1, max(q_bytes // 2, 256 << 20) // head_bytes)
    return ceil_div(heads, ceil_div(heads, most))
