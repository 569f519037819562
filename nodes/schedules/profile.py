"""A calibration's result, and its stored form."""

import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ...kernel.policy import LADDER
from .scales import LARGEST, SMALLEST
from .weights import fingerprint

FORMAT = "int8-attention-profile"
VERSION = 2  # version 1 has no weights and no gains
MAX_BYTES = 4 << 20
SLACK = 1.02  # schedulers round their noise levels differently
KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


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

    def warnings(self, patcher: Any, sigmas: list[float]) -> list[str]:
        """How a sampler run differs from what was measured. `sigmas` has the level before each step, and the last."""
        warnings = []
        if self.weights and fingerprint(patcher) not in self.weights:
            warnings.append(
                "The profile was calibrated on other weights: another checkpoint, weight type, LoRA or LoRA strength. "
                "Calibrate again, or turn profile_scales off."
            )
        high, low = self.levels[0].sigma, self.levels[-1].sigma
        steps = sigmas[:-1]
        if outside := sum(not low / SLACK <= sigma <= high * SLACK for sigma in steps):
            warnings.append(
                f"The profile measured noise levels from {high:.3g} to {low:.3g}. Outside them, "
                f"{outside} of this run's {len(steps)} steps took the nearest one."
            )
        return warnings

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "The profile") -> "Profile":
        if len(text) > MAX_BYTES:
            raise ValueError(f"{name} is too large: a profile is at most {MAX_BYTES >> 20} MiB.")
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is damaged: it is not valid JSON ({error}).") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f'{name} is not an INT8 Attention profile: its "format" is not "{FORMAT}".')
        version = stored.get("version")
        if type(version) is int and version > VERSION:
            raise ValueError(
                f"{name} is from a newer INT8 Attention (format version {version}, and this one reads {VERSION}). "
                "Update the node pack."
            )
        try:
            return _read(stored)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}.") from None


def _read(stored: dict[str, Any]) -> Profile:
    _number(_typed(stored.get("version"), "version", int), "version", 1, VERSION)
    model = _typed(stored.get("model"), "model", dict)
    model_id = ModelId(
        _typed(model.get("family"), "model.family", str),
        _typed(model.get("blocks"), "model.blocks", int),
        _typed(model.get("width"), "model.width", int),
    )
    levels = [_level(level, f"levels[{i}]") for i, level in enumerate(_typed(stored.get("levels"), "levels", list))]
    if not levels:
        raise ValueError("levels is empty")
    if (
        len(
            {
                len(row)
                for level in levels
                for row in (level.scales, level.precisions, level.errors, level.gains or level.errors)
            }
        )
        > 1
    ):
        raise ValueError("the lists in levels differ in length")
    levels.sort(key=lambda level: -level.sigma)
    weights = [_typed(each, "an entry of weights", str) for each in _typed(stored.get("weights", []), "weights", list)]
    return Profile(model_id, _number(stored.get("error_budget"), "error_budget"), tuple(levels), tuple(weights))


def _level(stored: Any, path: str) -> Level:
    _typed(stored, path, dict)
    scales, precisions, errors = (
        _typed(stored.get(key), f"{path}.{key}", list) for key in ("scales", "precisions", "errors")
    )
    if not scales:
        raise ValueError(f"{path}.scales is empty")
    for i, precision in enumerate(precisions):
        if precision not in LADDER:
            raise ValueError(f"{path}.precisions[{i}] is {precision!r:.40}, not one of {', '.join(LADDER)}")
    return Level(
        _number(stored.get("sigma"), f"{path}.sigma"),
        tuple(_number(scale, f"{path}.scales[{i}]", SMALLEST, LARGEST) for i, scale in enumerate(scales)),
        tuple(precisions),
        _figures(errors, f"{path}.errors"),
        _figures(_typed(stored.get("gains", []), f"{path}.gains", list), f"{path}.gains"),
    )


def _figures(stored: list[Any], path: str) -> tuple[float | None, ...]:
    return tuple(None if figure is None else _number(figure, f"{path}[{i}]") for i, figure in enumerate(stored))


def _typed(value: Any, path: str, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{path} is missing" if value is None else f"{path} is {value!r:.40}, not {KINDS[kind]}")
    return value


def _number(value: Any, path: str, low: float = 0, high: float = sys.float_info.max) -> float:
    if type(value) not in (int, float):
        raise ValueError(f"{path} is missing" if value is None else f"{path} is {value!r:.40}, not a number")
    if not low <= value <= high:
        raise ValueError(f"{path} is {value!r:.40}, which is out of range")
    return float(value)
