"""Where the kernel should beat stock attention on a card that could not be measured: one row per architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..contract.tiles import MAX_HEAD_DIM


@dataclass(frozen=True)
class Limits:
    # Per precision: the least effective length at which quantization pays for itself, and the least work (scores times
    # head dim) at which the launches do.
    fast: tuple[int, float]
    accurate: tuple[int, float]
    max_head_dim: int
    dense_masks: bool

    def allow(self, length: float, work: float, head_dim: int, precision: str, dense_mask: bool) -> bool:
        least_length, least_work = self.fast if precision == "fast" else self.accurate
        fits = head_dim <= self.max_head_dim and (self.dense_masks or not dense_mask)
        return fits and length >= least_length and work >= least_work


# Where Hopper draws level with cuDNN, its fastest SDPA, and with FlashAttention-2, which runs at half that speed there.
# The others come from published rates, with a margin.
_HOPPER = Limits((1800, 1.6e10), (3000, 2.6e10), 128, dense_masks=False)
_HOPPER_AGAINST_FLASH = Limits((1024, 2.5e9), (1024, 2.5e9), 128, dense_masks=False)
_A100 = Limits((4096, 2.6e10), (16384, 2.6e10), 128, dense_masks=False)
_RTX = Limits((1024, 4e9), (2048, 4e9), MAX_HEAD_DIM, dense_masks=True)

# The chips TU116 and TU117 report the capability of an RTX 20, so only the name tells.
_NO_TENSOR_CORES = re.compile(r"\b(GTX 16\d0|MX ?[45]50|T(400|500|550|600|1000|1200|2000)|CMP 30HX)\b")


def limits_for(name: str, capability: int, against_flash: bool) -> Limits | None:
    """None without tensor cores, and on data-centre Blackwell, where stock attention outruns mma.sync."""
    if 100 <= capability < 120 or (capability == 75 and _NO_TENSOR_CORES.search(name)):
        return None
    return {80: _A100, 90: _HOPPER_AGAINST_FLASH if against_flash else _HOPPER}.get(capability, _RTX)
