"""Which calls the kernel runs faster than stock attention: one rule per architecture."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..contract.tiles import MAX_HEAD_DIM
from .cards import card_of


@dataclass(frozen=True)
class Rule:
    # Per precision: the least effective length at which quantization pays for itself, and the least work (scores times
    # head dim) at which the launches do.
    fast: tuple[int, float]
    accurate: tuple[int, float]
    max_head_dim: int
    dense_masks: bool


# Where Hopper draws level with cuDNN, its fastest SDPA, and with FlashAttention-2, which runs at half that speed there.
# The others come from published rates, with a margin.
_HOPPER = Rule((1800, 1.6e10), (3000, 2.6e10), 128, dense_masks=False)
_HOPPER_AGAINST_FLASH = Rule((1024, 2.5e9), (1024, 2.5e9), 128, dense_masks=False)
_A100 = Rule((4096, 2.6e10), (16384, 2.6e10), 128, dense_masks=False)
_RTX = Rule((1024, 4e9), (2048, 4e9), MAX_HEAD_DIM, dense_masks=True)

# Shorter rows have few tiles to leave out, and smaller calls do not pay for three more launches.
_LEAST_SPARSE_KEYS = 8192
_LEAST_SPARSE_SCORES = 1e9


def rule_for(capability: int, against_flash: bool = False) -> Rule | None:
    """None where stock attention has matrix instructions that outrun mma.sync: data-centre Blackwell."""
    if 100 <= capability < 120:
        return None
    return {80: _A100, 90: _HOPPER_AGAINST_FLASH if against_flash else _HOPPER}.get(capability, _RTX)


def is_faster(
    device: torch.device | str,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    precision: str,
    dense_mask: bool = False,
    against_flash: bool = False,
) -> bool:
    """Whether the whole call, quantization included, should beat SDPA on `device`.

    `against_flash` says that SDPA would run FlashAttention-2, rather than the backend that is fastest on the card.
    """
    rule = rule_for(card_of(device).capability, against_flash)
    if rule is None or head_dim > rule.max_head_dim or (dense_mask and not rule.dense_masks):
        return False
    least_length, least_work = rule.fast if precision == "fast" else rule.accurate
    # Scores per quantized token, where a key costs three queries; equal lengths give that length.
    length = 4 * queries * keys / max(queries + 3 * keys, 1)
    # Below 64 channels the softmax sets the time.
    return length >= least_length and batch * heads * queries * keys * max(head_dim, 64) >= least_work


def is_sparse_faster(
    device: torch.device | str, batch: int, heads: int, queries: int, keys: int, head_dim: int, dense_mask: bool = False
) -> bool:
    """Whether `sparse_attention` should beat `attention` on a video, and cost little where it cannot."""
    if dense_mask or head_dim > MAX_HEAD_DIM or not card_of(device).tiles(None, head_dim, "fast").can_be_sparse(keys):
        return False
    return keys >= _LEAST_SPARSE_KEYS and queries >= 1024 and batch * heads * queries * keys >= _LEAST_SPARSE_SCORES
