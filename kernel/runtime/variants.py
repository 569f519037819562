"""What is compiled: one variant per tiling, dtype and kind of mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ..contract.structs import SURVEY_THREADS, header, type_code
from ..contract.tiles import Tiles, capability_of


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Variant:
    tiles: Tiles
    dtype: torch.dtype
    mask_dtype: torch.dtype | None = None
    dense_mask: bool = False
    causal: bool = False
    aligned: bool = True  # every row of every input is contiguous and made of whole 16-byte vectors
    sparse: bool = False

    def __str__(self) -> str:
        parts = [self.tiles.name, "fast" if self.tiles.fast else "accurate", f"head dim {self.tiles.head_dim}"]
        parts.append(str(self.dtype))
        if self.mask_dtype is not None:
            parts.append(f"{'dense' if self.dense_mask else 'key'} mask of {self.mask_dtype}")
        return ", ".join(
            parts + ["causal"] * self.causal + ["sparse"] * self.sparse + ["unaligned"] * (not self.aligned)
        )

    @property
    def quantize(self) -> Unit:
        return self._unit("quantize.cu", ALIGNED=self.aligned)

    @property
    def choose(self) -> Unit:
        """Only a sparse variant has it."""
        tiles = self.tiles
        sizes = {
            "BLOCK_M": tiles.block_m,
            "SAMPLED_ROWS": tiles.sampled_rows,
            "TILE_LOGITS_BYTES": tiles.tile_logits_bytes,
        }
        return self._unit("choose_tiles.cu", **sizes, THREADS=SURVEY_THREADS, CAUSAL=0, SPARSE=1)

    @property
    def attend(self) -> Unit:
        tiles = self.tiles
        return self._unit(
            "attention_wgmma.cu" if tiles.wgmma else "attention_mma.cu",
            BLOCK_M=tiles.block_m,
            SLABS=tiles.slabs,
            STAGES=tiles.stages,
            OVERLAP=tiles.overlap,
            THREADS=tiles.threads,
            BLOCKS_PER_SM=tiles.blocks_per_sm,
            SHARED_BYTES=tiles.shared_bytes,
            MASK_TYPE=type_code(self.mask_dtype),
            DENSE_MASK=self.dense_mask,
            CAUSAL=self.causal,
            SPARSE=self.sparse,
        )

    def _unit(self, source: str, **own: int) -> Unit:
        tiles = self.tiles
        definitions = {
            "HEAD_DIM": tiles.head_dim,
            "QK_DIM": tiles.qk_dim,
            "V_DIM": tiles.v_dim,
            "BLOCK_N": tiles.block_n,
            "FAST": tiles.fast,
            "WGMMA": tiles.wgmma,
            "CRUDE": tiles.crude,
            "HALF_SUMS": tiles.half_sums,
            "DTYPE": type_code(self.dtype),
            "HEAD_BYTES": tiles.head_bytes,
            "QUERY_TILE_BYTES": tiles.query_tile_bytes,
            "KEY_TILE_BYTES": tiles.key_tile_bytes,
            **own,
        }
        return Unit(source, ("--std=c++17", *(f"-D{name}={int(value)}" for name, value in definitions.items())))


@cache
def sources() -> dict[str, str]:
    folder = Path(__file__).parents[1] / "csrc"
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.cu*")} | {"shared.cuh": header()}


def architecture(target: str | None, card: int, known: Sequence[int]) -> str | None:
    """What to compile for a card of capability `card` with an NVRTC that knows `known`; None if nothing would run.

    Machine code for the card itself, PTX for an older target or from an older NVRTC. A target that is newer than the
    card lends only its tiles.
    """
    wanted = card if target is None else min(capability_of(target), card)
    best = max((capability for capability in known if 75 <= capability <= wanted), default=None)
    if best is None or (wanted == card == 90 and best != 90):
        return None
    if best != card:
        return f"compute_{best}"
    return "sm_90a" if card == 90 else f"sm_{card}"
