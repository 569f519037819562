"""What a calibration measured, and the scales and precisions that follow from it."""

import math
from dataclasses import dataclass, field

import numpy as np

from ...kernel import PRECISIONS
from ...kernel.policy import STOCK, Detour
from ..schedules.profile import Level, ModelId, Profile

SCALES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)
CLEARLY_BETTER = 0.95
# Noise averages out over blocks and steps, and bias adds up. Up to here a gain is no more than the kernel's own.
HARMLESS_GAIN = 0.0005
MAX_LEVELS = 400  # keeps a profile well inside its size limit

# Of one block at one noise level: [precision, scale, fitted or held-out rows, error or gain].
Figures = np.ndarray


def decide(figures: Figures, budget: float) -> tuple[float, str]:
    """The cheapest precision that meets the budget, at its best scale of those that add no bias."""
    for precision, table in zip(PRECISIONS, figures, strict=True):
        errors, gains = table[..., 0], table[..., 1].mean(axis=1)
        fitted, held_out = errors.T
        best = int(np.where(gains <= max(gains[0], HARMLESS_GAIN), fitted, np.inf).argmin())
        if not held_out[best] < CLEARLY_BETTER * held_out[0]:
            best = 0
        if errors[best].max() <= budget:
            return SCALES[best], precision
    return 1.0, STOCK


@dataclass
class Findings:
    """Of any number of sampler runs on one model."""

    model: ModelId
    blocks: int
    weights: set[str] = field(default_factory=set)
    figures: dict[float, dict[int, Figures]] = field(default_factory=dict)  # by sigma and block
    reasons: set[str] = field(default_factory=set)  # why calls were not measured
    obstacle: str | None = None  # why a whole run was not
    _decided: dict[float, dict[float, Level]] = field(default_factory=dict)  # by sigma and budget

    def record(self, sigma: float, block: int, figures: Figures) -> None:
        """A block is as bad as its worst call."""
        level = self.figures.setdefault(sigma, {})
        level[block] = np.maximum(level.get(block, figures), figures)
        self._decided[sigma] = {}

    @classmethod
    def total(cls, runs: list["Findings"]) -> "Findings":
        total = cls(runs[0].model, runs[0].blocks)
        for run in runs:
            total.weights |= run.weights
            total.reasons |= run.reasons
            total.obstacle = total.obstacle or run.obstacle
            for sigma, level in run.figures.items():
                for block, figures in level.items():
                    total.record(sigma, block, figures)
        return total

    def sigmas(self) -> list[float]:
        return sorted(self.figures, reverse=True)

    def can_make_profile(self) -> bool:
        """Memory runs out on the longest calls, and a profile without those would mislead."""
        return bool(self.figures) and Detour.MEMORY not in self.reasons

    def why_empty(self) -> str:
        if Detour.MEMORY in self.reasons:
            return "Memory ran out while calls were measured. Free some video memory, or calibrate on a smaller latent."
        if self.obstacle:
            return f"There is nothing to calibrate: {self.obstacle}"
        reasons = "; ".join(sorted(self.reasons)) or "no attention call reached the node"
        return (
            f"There is nothing to calibrate: {reasons}. "
            'Set engine to "reference" to calibrate without the kernel, or min_tokens to 1 to include short calls.'
        )

    def profile(self, budget: float, most_levels: int = MAX_LEVELS) -> Profile:
        sigmas = self.sigmas()
        if not self.can_make_profile():
            raise ValueError(self.why_empty())
        kept = [sigmas[round(index)] for index in np.linspace(0, len(sigmas) - 1, min(len(sigmas), most_levels))]
        for sigma in kept:
            if budget not in self._decided[sigma]:
                self._decided[sigma][budget] = self._level(sigma, budget)
        levels = tuple(self._decided[sigma][budget] for sigma in kept)
        return Profile(self.model, budget, levels, tuple(sorted(self.weights)))

    def _level(self, sigma: float, budget: float) -> Level:
        entries = []
        for block in range(self.blocks):
            figures = self.figures[sigma].get(block)
            if figures is None:
                entries.append((1.0, PRECISIONS[0], *[None] * 2))
            else:
                entries.append((*decide(figures, budget), *map(_stored, figures[0, 0].max(axis=0).tolist())))
        return Level(sigma, *zip(*entries, strict=True))


def _stored(figure: float) -> float | None:
    return round(figure, 5) if math.isfinite(figure) else None
