"""A calibration's result, and its stored form."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...bench.stored import Format
from ...kernel.policy import LADDER
from .scales import LARGEST, SMALLEST
from .weights import fingerprint

FORMAT = Format("int8-attention-profile", 2, "an INT8 Attention profile")  # version 1 has no weights and no gains
MAX_BYTES = 4 << 20
SLACK = 1.02  # schedulers round their noise levels differently


def listed_blocks(network: torch.nn.Module) -> int:
    """Part of a stored model's identity, so it must not change. It counts some modules that get no block number."""
    return sum(
        not isinstance(block, torch.nn.Sequential)
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.ModuleList) and name.endswith(("blocks", "layers", "refiner"))
        for block in module
    )


@dataclass(frozen=True)
class ModelId:
    """An architecture. It leaves out the weights, so that a profile outlasts LoRAs and weight quantization."""

    family: str
    blocks: int
    width: int

    @classmethod
    def of(cls, model: Any) -> "ModelId":
        network = model.diffusion_model
        widths = Counter(module.in_features for module in network.modules() if hasattr(module, "in_features"))
        width = widths.most_common(1)[0][0] if widths else 0
        return cls(type(model.model_config).__name__, listed_blocks(network), width)

    def __str__(self) -> str:
        return f"{self.family} ({self.blocks} blocks, width {self.width})"


@dataclass(frozen=True)
class Level:
    """One noise level, with an entry per block."""

    sigma: float
    scales: tuple[float, ...]
    precisions: tuple[str, ...]
    errors: tuple[float | None, ...]  # of "fast" at scale 1
    gains: tuple[float | None, ...] = ()  # the same, or empty if not measured


@dataclass(frozen=True)
class Profile:
    model: ModelId
    error_budget: float
    levels: tuple[Level, ...]
    weights: tuple[str, ...] = ()  # the fingerprints of those that were measured, or empty if not known

    def nearest(self, sigma: float) -> Level:
        return min(self.levels, key=lambda level: abs(level.sigma - sigma))

    def check_model(self, model: ModelId) -> None:
        if model != self.model:
            raise ValueError(
                f"The profile is from another model: it was calibrated on {self.model}, and this is {model}. "
                "Run INT8 Calibrate on this model."
            )

    def warnings(self, patcher: Any, sigmas: list[float], sampler: str | None, with_scales: bool) -> list[str]:
        """How a sampler run differs from what was measured. `sigmas` has the level before each step, and the last."""
        warnings = []
        # Without its scales, a profile only ever raises a precision, which harms no weights.
        if with_scales and self.weights and fingerprint(patcher) not in self.weights:
            warnings.append(
                "The profile was calibrated on other weights: another checkpoint, weight type, LoRA or LoRA strength. "
                "Calibrate again, or turn profile_scales off."
            )
        high, low = self.levels[0].sigma, self.levels[-1].sigma
        steps = sigmas[:-1]
        if outside := sum(not low / SLACK <= sigma <= high * SLACK for sigma in steps):
            warnings.append(
                f"The profile measured noise levels from {high:.3g} to {low:.3g}. Outside them, "
                f"{outside} of the {len(steps)} steps of {f'sampler #{sampler}' if sampler else 'the run'} took the "
                "nearest one."
            )
        return warnings

    def to_json(self) -> str:
        return FORMAT.write(self)

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "The profile") -> "Profile":
        if len(text) > MAX_BYTES:
            raise ValueError(f"{name} is too large: a profile is at most {MAX_BYTES >> 20} MiB.")
        profile = FORMAT.read(cls, text, name, _check)
        return replace(profile, levels=tuple(sorted(profile.levels, key=lambda level: -level.sigma)))


def _check(profile: Profile) -> None:
    _check_range(profile.error_budget, "error_budget")
    lengths: set[int] = set()
    for i, level in enumerate(profile.levels):
        _check_range(level.sigma, f"levels[{i}].sigma")
        for block, scale in enumerate(level.scales):
            _check_range(scale, f"levels[{i}].scales[{block}]", SMALLEST, LARGEST)
        for block, precision in enumerate(level.precisions):
            if precision not in LADDER:
                raise ValueError(
                    f'levels[{i}].precisions[{block}] is "{precision:.40}", not one of {", ".join(LADDER)}'
                )
        lengths |= set(map(len, (level.scales, level.precisions, level.errors, level.gains or level.errors)))
    if len(lengths) > 1:
        raise ValueError("the lists in levels differ in length")
    if not any(lengths):
        raise ValueError("the lists in levels are empty" if profile.levels else "levels is empty")


def _check_range(value: float, path: str, low: float = 0, high: float = math.inf) -> None:
    if not low <= value <= high:
        raise ValueError(f"{path} is {value:g}, which is out of range")
