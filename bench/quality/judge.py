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
from .entrants import STOCK, Entrant
from .model import CHANNELS, LAYERS, PATCH, Grid, SmallWan
from .scores import MAX_PSNR, Figures, Score

BATCH = 4  # seeds, which make the 12 heads of Wan 1.3B
SHIFT = 5.0
CHECKED_ROWS = 4096


@dataclass
class _Leg:
    """Some steps of one batch: where they ended, and what was measured on the way."""

    latent: Tensor
    stopwatch: Stopwatch
    readings: list[Tensor] = field(default_factory=list)
    densities: list[Tensor] = field(default_factory=list)


class Judge:
    def __init__(self, model: SmallWan, grid: Grid, seeds: Sequence[int], steps: int) -> None:
        self._model, self._grid = model, grid
        self._device = model.to_pixels.device
        self._batches = [tuple(seeds[first : first + BATCH]) for first in range(0, len(seeds), BATCH)]
        even = torch.linspace(1, 0, steps + 1, device=self._device)
        self._sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
        self._early = range(math.ceil(steps / 5))
        self._late = range(len(self._early), steps)
        self._checked_steps = {max(twentieths * steps // 20, self._late[0]) for twentieths in (5, 11, 17)}
        rows = torch.randperm(math.prod(grid), generator=torch.Generator().manual_seed(0))
        self._checked_rows = rows[:CHECKED_ROWS].to(self._device)
        # Sparse kernels start from a dense one's first steps, which are run once.
        self._warm_ups: dict[tuple[str, tuple[int, ...]], _Leg] = {}
        self._stock_videos: Tensor | None = None

    @torch.inference_mode()
    def score(self, entrant: Entrant) -> Score:
        """`STOCK` goes first. Another kernel's failure costs only its own score, unless it raises DeviceLost."""
        try:
            return Score(entrant.name, entrant.kind, entrant.warm_up is not None, self._figures(entrant))
        except Exception as error:
            require_device(self._device, entrant.name, "the small model")
            if entrant is STOCK:
                raise ValueError(f"Stock attention cannot sample at this size: {describe(error)}") from error
            return Score(entrant.name, entrant.kind, entrant.warm_up is not None, detail=describe(error))

    def _figures(self, entrant: Entrant) -> Figures:
        early = [self._warm_up(entrant.warm_up or entrant, seeds) for seeds in self._batches]
        late = [
            self._sample(entrant, leg.latent, self._late, seeds[0])
            for leg, seeds in zip(early, self._batches, strict=True)
        ]
        if not all(leg.latent.isfinite().all() for leg in late):
            raise ValueError("its videos are not finite")
        videos = torch.cat([self._model.decode(leg.latent) for leg in late])
        if self._stock_videos is None:
            self._stock_videos = videos
        psnr = -10 * (videos - self._stock_videos).square().flatten(1).mean(1).log10()
        worst, typical, gains = torch.stack([reading for leg in late for reading in leg.readings], 1)
        densities = [density for leg in late for density in leg.densities]
        return Figures(
            all_ms=sum(leg.stopwatch.total_ms() for leg in early + late),
            late_ms=sum(leg.stopwatch.total_ms() for leg in late),
            relative_l2=typical.square().mean().sqrt().item(),
            worst_head_l2=worst.max().item(),
            gain=gains.square().mean().sqrt().item(),
            density=torch.cat(densities).mean().item() if densities else None,
            psnr=psnr.clamp(max=MAX_PSNR).tolist(),
        )

    def _warm_up(self, entrant: Entrant, seeds: tuple[int, ...]) -> _Leg:
        if (entrant.name, seeds) not in self._warm_ups:
            size = (CHANNELS, self._grid.frames, PATCH * self._grid.rows, PATCH * self._grid.columns)
            noise = torch.stack([torch.randn(size, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
            self._warm_ups[entrant.name, seeds] = self._sample(entrant, noise.to(self._device), self._early, seeds[0])
        return self._warm_ups[entrant.name, seeds]

    def _sample(self, entrant: Entrant, latent: Tensor, steps: range, seed: int) -> _Leg:
        """Euler steps of flow matching."""
        leg = _Leg(latent, Stopwatch(self._device))

        def attend(step: int, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            draws = (seed * self._late.stop + step) * LAYERS + layer
            if step == steps[0] and layer == 0:  # A first call may compile or tune.
                entrant.attention(q, k, v, draws)
            with leg.stopwatch:
                out, density = entrant.attention(q, k, v, draws)
            if density is not None:
                leg.densities.append(density)
            if step in self._checked_steps:
                stock = STOCK.attention(q[:, :, self._checked_rows], k, v, draws)[0].float()
                v_mean = v.mean(2, keepdim=True, dtype=torch.float32)
                leg.readings.append(compare(out[:, :, self._checked_rows], stock, v_mean))
            return out

        for step in steps:
            velocity = self._model(leg.latent, self._sigmas[step : step + 1], functools.partial(attend, step))
            leg.latent = leg.latent + (self._sigmas[step + 1] - self._sigmas[step]) * velocity
        return leg
