"""The state behind one `enable`: a policy for each denoiser and run, and the count of what it decided."""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from typing import ClassVar

import torch
from torch import Tensor

from ..policy import EXACT_BACKEND, Call, Declined, Policy, Settings, Site, Tally
from ..policy.effects import Asked, effects
from ..policy.probe import is_capturing
from ..policy.report import count_line, measured_line, move_lines
from ..policy.route import SLOWER
from .steps import ASSUMED_STEPS, Loop, Steps, StepSettings, Timestep

# Programs look these up in `Patch.declined`, so they keep the words that they were released with.
RELEASED_REASONS = {
    "shorter than min_tokens": "below min_tokens",
    SLOWER: "stock attention is faster",
}
NO_SCHEDULE = (
    "No scheduler was found, so the steps were placed by their timesteps alone, and dense_last_steps cannot act. "
    "Give `enable` the pipeline whose scheduler the loop uses."
)
NO_STEPS = "No timestep was seen, so no setting could follow the steps. Call the model, not `forward`, with a tensor."
CAPTURED = "A CUDA graph was captured. Its replays repeat one step's choices, and are neither checked nor counted."

logger = logging.getLogger("int8_attention")


class Patch:
    """`int8_calls` and `declined` (calls by reason) count from the start, and `summary()` tells of the latest run."""

    def __init__(self, asked: Asked | None = None, steps: Steps | None = None) -> None:
        self.int8_calls = 0
        self.declined: Counter[str] = Counter()
        self._run: object = None
        self._tally = Tally()
        self._captured = False
        self._asked, self._steps = asked or Asked(), steps or Steps(StepSettings())

    def summary(self) -> str:
        """The calls that ran in INT8, why the others did not, what the guard measured, and what the settings did."""
        calls, findings, loop = self._tally.calls(), self._tally.findings(), self._steps.loop
        lines = [count_line(calls), measured_line(findings), *move_lines(findings)]
        lines += [effect.text for effect in effects(self._asked, calls, findings)]
        by_step = self._asked.sparsity or self._steps.settings != StepSettings()
        if by_step and loop and not loop.has_schedule:
            lines.append(NO_SCHEDULE)
        if by_step and self._run is None and (self.int8_calls or self.declined):
            lines.append(NO_STEPS)
        if self._captured:
            lines.append(CAPTURED)
        return "\n".join(filter(None, lines))

    def _tally_of_run(self) -> Tally:
        if self._steps.run is not self._run:
            self._run, self._tally = self._steps.run, Tally()
        return self._tally

    def _decline(self, reason: str, unexpected: bool) -> None:
        if unexpected and reason not in self.declined:
            logger.warning("INT8 attention is using stock attention: %s", reason)
        self.declined[RELEASED_REASONS.get(reason, reason)] += 1


class Denoiser:
    """Starts a new policy with each loop, so that a seed gives the same picture whatever ran before."""

    def __init__(self, patch: Patch, settings: Settings, seed: int = 0) -> None:
        self._patch, self._seed = patch, seed
        self._policy = Policy(settings, ASSUMED_STEPS, seed, patch._tally)
        self._loop: Loop | None = None
        self._site: Site | None = None
        self._calls: Counter[str] = Counter()  # they stand in for the steps where nothing else tells them

    def begin(self, timestep: Tensor) -> None:
        if is_capturing():  # the graph holds the step of the call before it
            self._patch._captured = True
            return
        settings, steps = self._policy.settings, self._patch._steps
        # Reading it waits for the GPU.
        matters = settings.max_error or settings.tolerance or steps.settings != StepSettings()
        given = timestep.cpu().double() if matters else None
        self._site = self._follow(Timestep() if given is None else Timestep(float(given.mean()), float(given.max())))

    def _follow(self, timestep: Timestep) -> Site:
        steps = self._patch._steps
        site = steps.begin(timestep)
        if steps.loop and steps.loop is not self._loop:
            self._loop = steps.loop
            self._policy = Policy(self._policy.settings, steps.loop.count, self._seed, self._patch._tally_of_run())
        return site

    def attend(self, place: Place, call: Call) -> Tensor | None:
        """None if the caller must run stock attention."""
        site = self._site
        if site is None:  # no timestep was seen
            counted = self._patch._steps.scheduler_counts()
            site = self._follow(Timestep()) if counted else Site(step=self._calls[place.name])
        answer = self._policy.attend(site._replace(block=place.block, layer=(place.name, 0)), call)
        self._calls[place.name] += 1
        if isinstance(answer, Declined):
            self._patch._decline(answer.reason, unexpected=not self._policy.engine.fit(call).kernel)
            return None
        self._patch.int8_calls += 1
        return answer

    @torch.compiler.disable  # traced, the count would be frozen
    def pass_over(self, reason: str, unexpected: bool = False) -> None:
        """Count a call that could not be offered to the policy."""
        self._policy.tally.declined(reason, None, EXACT_BACKEND)
        self._patch._decline(reason, unexpected)


class Place:
    """A module. A compiled graph names it by `handle`: a number would need a graph for each block."""

    _by_handle: ClassVar[weakref.WeakValueDictionary[int, Place]] = weakref.WeakValueDictionary()

    def __init__(self, denoiser: Denoiser, block: int | None, name: str = "") -> None:
        self.denoiser, self.block, self.name = denoiser, block, name
        self.handle = torch.tensor([id(self)], device="cpu")
        self._by_handle[id(self)] = self

    @classmethod
    def of(cls, handle: Tensor) -> Place:
        return cls._by_handle[int(handle)]

    def __reduce__(self) -> tuple[object, ...]:
        return Place, (self.denoiser, self.block, self.name)

    def __deepcopy__(self, memo: object) -> Place:
        """A copy of the model reports to the same patch."""
        return self
