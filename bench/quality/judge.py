"""Samples the same seeds with each kernel, and holds its videos against those of stock attention."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...kernel.policy.probe import compare
from ..contenders import describe
from ..meters import Stopwatch
from ..trial import require_device
from .entrants import STOCK, Entrant, Place
from .scores import MAX_PSNR, Figures, Score
from .video import LAYERS, Grid, VideoModel

SHIFT = 5.0
CHECKED_ROWS = 4096


def psnr(videos: Tensor, stock: Tensor) -> list[float]:
    return (-10 * (videos - stock).square().flatten(1).mean(1).log10()).clamp(max=MAX_PSNR).tolist()


@dataclass
class _Leg:
    """Some steps of one batch: where they ended, and what was measured on the way."""

    latent: Tensor
    stopwatch: Stopwatch
    readings: list[Tensor] = field(default_factory=list)
    densities: list[Tensor] = field(default_factory=list)


class Judge:
    def __init__(self, model: VideoModel, grid: Grid, seeds: Sequence[int], steps: int, dropped: int = 0) -> None:
        self._model, self._grid, self._steps, self._dropped = model, grid, steps, dropped
        self._device, batch = model.to_pixels.device, model.seeds_per_batch
        self._batches = [tuple(seeds[first : first + batch]) for first in range(0, len(seeds), batch)]
        even = torch.linspace(1, 0, steps + 1, device=self._device)
        self._sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
        self._early = range(math.ceil(steps / 5))
        self._late = range(len(self._early), steps)
        self._checked_steps = {max(twentieths * steps // 20, self._late[0]) for twentieths in (5, 11, 17)}
        self._checked_rows = functools.cache(self._choose_rows)
        # Stock attention's first steps are run once, and are the sparse peers' too.
        self._early_legs: dict[tuple[str, tuple[int, ...]], _Leg] = {}
        self._stock_videos: Tensor | None = None

    @torch.inference_mode()
    def score(self, entrant: Entrant) -> Score:
        """`STOCK` goes first. Another kernel's failure costs only its own score, unless it raises DeviceLost."""
        try:
            return Score(entrant.name, entrant.kind, entrant.sparse, self._figures(entrant))
        except Exception as error:
            require_device(self._device, entrant.name, "the small model")
            if entrant is STOCK:
                raise ValueError(f"Stock attention cannot sample at this size: {describe(error)}") from error
            return Score(entrant.name, entrant.kind, entrant.sparse, detail=describe(error))

    def _figures(self, entrant: Entrant) -> Figures:
        early = [self._early_leg(STOCK if entrant.warms_up else entrant, seeds) for seeds in self._batches]
        late = [
            self._sample(entrant, leg.latent, self._late, seeds)
            for leg, seeds in zip(early, self._batches, strict=True)
        ]
        if not all(leg.latent.isfinite().all() for leg in late):
            raise ValueError("its videos are not finite")
        videos = torch.cat([self._model.decode(leg.latent) for leg in late])
        if self._stock_videos is None:
            self._stock_videos = videos
        worst, typical, gains = torch.stack([reading for leg in late for reading in leg.readings], 1)
        densities = [density for leg in early + late for density in leg.densities]
        return Figures(
            all_ms=sum(leg.stopwatch.total_ms() for leg in early + late),
            late_ms=sum(leg.stopwatch.total_ms() for leg in late),
            relative_l2=typical.square().mean().sqrt().item(),
            worst_head_l2=worst.max().item(),
            gain=gains.square().mean().sqrt().item(),
            density=torch.stack(densities).mean().item() if densities else None,
            psnr=psnr(videos, self._stock_videos),
        )

    def _early_leg(self, entrant: Entrant, seeds: tuple[int, ...]) -> _Leg:
        if (entrant.name, seeds) not in self._early_legs:
            noise = torch.stack([self._grid.noise(seed) for seed in seeds]).to(self._device)
            self._early_legs[entrant.name, seeds] = self._sample(entrant, noise, self._early, seeds)
        return self._early_legs[entrant.name, seeds]

    def _sample(self, entrant: Entrant, latent: Tensor, steps: range, seeds: tuple[int, ...]) -> _Leg:
        """Euler steps of flow matching."""
        leg, called = _Leg(latent, Stopwatch(self._device)), set()

        def attend(step: int, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            place = Place(seeds[0] * LAYERS + layer, step, self._steps)
            if q.shape not in called:  # A first call may compile or tune.
                called.add(q.shape)
                entrant.attention(q, k, v, place)
            with leg.stopwatch:
                out, density = entrant.attention(q, k, v, place)
            if density is not None:
                leg.densities.append(density.mean())
            if step in self._checked_steps:
                rows = self._checked_rows(q.shape[2])
                stock = STOCK.attention(q[:, :, rows], k, v, place)[0].float()
                leg.readings.append(compare(out[:, :, rows], stock, v.mean(2, keepdim=True, dtype=torch.float32)))
            return out

        predict = self._model.predictor(seeds, self._grid, self._dropped)
        for step in steps:
            velocity = predict(leg.latent, self._sigmas[step : step + 1], functools.partial(attend, step))
            leg.latent = leg.latent + (self._sigmas[step + 1] - self._sigmas[step]) * velocity
        return leg

    def _choose_rows(self, tokens: int) -> Tensor:
        return torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[:CHECKED_ROWS].to(self._device)
