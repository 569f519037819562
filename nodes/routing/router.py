"""The INT8 Attention node's sampler run: what holds for each model call, and what is redone when the guard trips."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..schedules.profile import Level, Profile
from ..schedules.schedule import Schedule
from .blocks import BlockList, top_level_blocks
from .engine import Engine
from .guard import Guard
from .hook import KEY, Hook, remember_step_cache
from .noise import NoiseRange
from .probe import Transfer
from .route import OVER_MAX_ERROR, RoutedEvaluation


@dataclass(frozen=True)
class Settings:
    precision: str = "fast"
    min_tokens: int = 0
    engine: str = "auto"
    start_percent: float = 0.0
    end_percent: float = 1.0
    exact_blocks: BlockList = field(default_factory=BlockList)
    max_error: float = 0.0
    schedule: Schedule | None = None

    @property
    def windowed(self) -> bool:
        return self.start_percent > 0 or self.end_percent < 1


class ModelAtFault(Exception):
    """Ends a second pass that cannot give a finite result."""


class Router(Hook):
    def __init__(
        self,
        settings: Settings,
        noise: NoiseRange,
        expected_blocks: int,
        own_backends: bool = False,
        stock_is_flash: bool = False,
        **host: Any,
    ) -> None:
        """`own_backends`: the checkpoint names attention backends, which ComfyUI uses only while the slot is free."""
        super().__init__(Engine(settings.engine, settings.min_tokens, stock_is_flash), **host)
        self.settings = settings
        self.exact_blocks = settings.exact_blocks.resolve(expected_blocks)
        # Replaced when the steps are known. A guider that skips that wrapper still has each first call probed.
        self.guard = Guard(settings.max_error, steps=1) if settings.max_error else None
        # A guess, and None unless a second pass can follow: only then may a probed call's output go on unchecked.
        self.last_block: int | None = None
        self.step = 0
        self.repeats = 0
        self.notes: list[str] = []
        self._noise = noise
        self._own_backends = own_backends
        self._window = None
        if settings.windowed:
            self._window = (noise.sigma(settings.end_percent), noise.sigma(settings.start_percent))
        self._model_at_fault = False

    def install(self, options: dict[str, Any]) -> None:
        super().install(options)
        if self.settings.max_error:
            options["wrappers"].setdefault("sampler_sample", {})[KEY] = [self._guarded_sample]

    def evaluate(self, forward: Callable[..., Tensor], x: Tensor, sigma: Tensor, options: dict[str, Any]) -> Tensor:
        lane = (x.device, x.shape, tuple(options.get("cond_or_uncond", ())))
        scale, level, refusal = self._at(sigma)
        if refusal and self._own_backends:
            self.vacate(options)

        def attempt(refusal: str | None) -> tuple[RoutedEvaluation, Tensor]:
            evaluation = RoutedEvaluation(self, lane, scale, level, refusal)
            return evaluation, forward(evaluation)

        def repeat(refusal: str | None) -> tuple[RoutedEvaluation, Tensor]:
            self.repeats += 1
            return attempt(refusal)

        evaluation, output = attempt(refusal)
        if self.settings.exact_blocks.ranges and self.block_numbers:
            # Only a finished call shows for certain which block is the last.
            count = len(self.block_numbers)
            self.exact_blocks = self.settings.exact_blocks.resolve(count)
            if not refusal and any(block < count for block in self.exact_blocks ^ evaluation.exact_blocks):
                evaluation, output = repeat(None)
        if guard := self.guard:
            # The readings come after the fact, so a spoiled call is made again on stock.
            readings, finite = evaluation.probes.read(output)
            finite = finite or self._model_at_fault
            if guard.culprits(readings, finite):
                readings += [probe.read() for probe in evaluation.mended]
                evaluation, output = repeat("step redone after a layer went over max_error")
                if output.isfinite().all():
                    guard.demote(guard.culprits(readings, finite), self.step)
                else:
                    self._model_at_fault = bool(self._model_at_fault or x.isfinite().all())
                    guard.approve(readings, self.step)
            else:
                guard.approve(readings, self.step)
                guard.defer(evaluation.mended)
                if readings or evaluation.mended:
                    guard.output_sums.append(Transfer(output.sum(dtype=torch.float32)))
        self.tally.add(evaluation.outcomes, evaluation.kernels)
        return output

    def _at(self, sigmas: Tensor) -> tuple[float, Level | None, str | None]:
        """The list's scale, the profile's level, and the reason to decline every call at this noise level."""
        schedule = self.settings.schedule
        if self._window is None and schedule is None:
            return 1.0, None, None  # without reading the level, which waits for the GPU
        sigma = float(sigmas.flatten()[0])
        if self._window and not self._window[0] <= sigma <= self._window[1]:
            return 1.0, None, "outside start_percent to end_percent"
        if isinstance(schedule, Profile):
            return 1.0, schedule.nearest(sigma), None
        return schedule.scales[self._noise.bin(sigma, len(schedule.scales))] if schedule else 1.0, None, None

    def _guarded_sample(
        self, executor: Any, guider: Any, sigmas: Tensor, extra_args: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        def count_step(step: int, *progress: Any, **more: Any) -> Any:
            self.step = step + 1
            answer = callback and callback(step, *progress, **more)
            if self._model_at_fault and self.guard and self.guard.every_step:
                raise ModelAtFault  # where ComfyUI raises a user's interrupt too
            return answer

        def sample(guard: Guard, last_block: int | None) -> Tensor:
            self.guard, self.last_block, self.step = guard, last_block, 0
            return executor(guider, sigmas, extra_args, count_step, *args, **kwargs)

        restore_step_cache = remember_step_cache(extra_args["model_options"]["transformer_options"])
        guard = Guard(self.settings.max_error, len(sigmas) - 1)
        latent = sample(guard, top_level_blocks(guider.model_patcher.model.diffusion_model) - 1)
        outputs_finite = guard.finish()
        self.tally.decline(guard.replaced, OVER_MAX_ERROR)
        # Checking each step for NaN would stall the GPU each step. NaN never leaves a latent, so the last one tells.
        may_be_ours = self.tally.as_dict()["int8_calls"] and not self._model_at_fault
        if may_be_ours and not (outputs_finite and latent.isfinite().all()):
            self.notes.append("The result was not finite, so it was sampled again with the guard on every step.")
            restore_step_cache()
            try:
                latent = sample(Guard(self.settings.max_error, len(sigmas) - 1, every_step=True), None)
            except ModelAtFault:
                self.guard = guard  # the summary describes the latent that is returned
        if self._model_at_fault:
            self.notes.append("The model's output is not finite with stock attention either.")
        return latent
