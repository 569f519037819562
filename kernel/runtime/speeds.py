"""How fast the kernel and stock attention are on one kind of call, and what follows for other sizes."""

from __future__ import annotations

from bisect import bisect
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch.nn.attention import SDPBackend


class Stock(NamedTuple):
    """The backends that SDPA may use, in this order if `ordered` and else in torch's."""

    backends: tuple[SDPBackend, ...]
    ordered: bool


class Case(NamedTuple):
    """All that a call's speed depends on, but its sizes and the card."""

    dtype: torch.dtype
    head_dim: int
    precision: str
    mask: Literal["keys", "dense"] | None
    stock: Stock
    target: str | None = None


@dataclass(frozen=True)
class Speeds:
    backend: str  # the one that SDPA chose
    least_seconds: float  # of the kernel's shortest call
    lengths: list[int]
    # Seconds per score on a full card, at each length.
    ours: list[float]
    stock: list[float]

    def gain(self, length: float, scores: int) -> float:
        """The kernel's speed over stock attention's. Only the kernel is charged for launching, to stay safe."""
        ours, stock = (scores * self._at(length, costs) for costs in (self.ours, self.stock))
        return stock / max(ours, self.least_seconds)

    def _at(self, length: float, costs: list[float]) -> float:
        """What is done once a token costs each score 1 / length. Longer calls than were timed count as the longest."""
        length = min(length, self.lengths[-1])
        upper = min(max(bisect(self.lengths, length), 1), len(costs) - 1)
        short, long = self.lengths[upper - 1 : upper + 1]
        share = (1 / short - 1 / length) / (1 / short - 1 / long)
        return costs[upper - 1] + share * (costs[upper] - costs[upper - 1])

    def __str__(self) -> str:
        points = zip(self.lengths, self.ours, self.stock, strict=True)
        gains = ", ".join(f"{stock / ours:.2f}x at {length:,}" for length, ours, stock in points)
        return f"{gains} tokens, measured against {self.backend}"


def effective_length(queries: int, keys: int) -> float:
    """Scores per quantized token, where a key costs three queries. Equal lengths give that length."""
    return 4 * queries * keys / max(queries + 3 * keys, 1)
