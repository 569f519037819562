"""The state behind one `enable`: a policy for each denoiser and run, and the count of what it decided."""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from typing import ClassVar

import torch
from torch import Tensor

from ..policy import EXACT_BACKEND, Call, Declined, Policy, Settings, Tally
from ..policy.report import count_line, measured_line, move_lines
from .steps import Steps

# Programs look these up in `Patch.declined`, so they keep the words that they were released with.
RELEASED_REASONS = {
    "shorter than min_tokens": "below min_tokens",
    "stock attention is faster at this size": "stock attention is faster",
}

logger = logging.getLogger("int8_attention")


class Patch:
    """`int8_calls` and `declined` (calls by reason) count from the start, and `summary()` tells of the latest run."""

    def __init__(self) -> None:
        self.int8_calls = 0
        self.declined: Counter[str] = Counter()
        self._timesteps: object = None
        self._tally = Tally()

    def summary(self) -> str:
        """The calls that ran in INT8, why the others did not, and what the guard measured and did."""
        findings = self._tally.findings()
        return "\n".join(
            filter(None, [count_line(self._tally.calls()), measured_line(findings), *move_lines(findings)])
        )

    def _tally_of_run(self, timesteps: object) -> Tally:
        if timesteps is not self._timesteps:
            self._timesteps, self._tally = timesteps, Tally()
        return self._tally

    def _decline(self, reason: str, unexpected: bool) -> None:
        if unexpected and reason not in self.declined:
            logger.warning("INT8 attention is using stock attention: %s", reason)
        self.declined[RELEASED_REASONS.get(reason, reason)] += 1


class Denoiser:
    """Starts a new policy with each run, so that a seed gives the same picture whatever ran before."""

    def __init__(self, patch: Patch, settings: Settings, steps: Steps, seed: int = 0) -> None:
        self._patch, self._steps, self._seed = patch, steps, seed
        self._policy = Policy(settings)
        self._calls: Counter[Place] = Counter()

    def attend(self, place: Place, call: Call) -> Tensor | None:
        """None if the caller must run stock attention."""
        policy = self._current_policy()
        answer = policy.attend(self._steps.site(place.block, self._calls[place])._replace(layer=(place.name, 0)), call)
        self._calls[place] += 1
        if isinstance(answer, Declined):
            self._patch._decline(answer.reason, unexpected=not policy.engine.fit(call).kernel)
            return None
        self._patch.int8_calls += 1
        return answer

    @torch.compiler.disable  # traced, the count would be frozen
    def pass_over(self, reason: str, unexpected: bool = False) -> None:
        """Count a call that could not be offered to the policy."""
        self._current_policy().tally.declined(reason, None, EXACT_BACKEND)
        self._patch._decline(reason, unexpected)

    def _current_policy(self) -> Policy:
        timesteps = self._steps.timesteps()
        tally = self._patch._tally_of_run(timesteps)
        if tally is not self._policy.tally:
            self._policy = Policy(self._policy.settings, len(timesteps), self._seed, tally)
            self._calls.clear()
        return self._policy


class Place:
    """One attention module. A compiled graph names it by `handle`: a number would need a graph for each block."""

    _by_handle: ClassVar[weakref.WeakValueDictionary[int, Place]] = weakref.WeakValueDictionary()

    def __init__(self, denoiser: Denoiser, block: int | None, name: str = "") -> None:
        self.denoiser, self.block, self.name = denoiser, block, name
        self.handle = torch.tensor([id(self)], device="cpu")
        self._by_handle[id(self)] = self

    @classmethod
    def of(cls, handle: Tensor) -> Place:
        return cls._by_handle[int(handle)]

    def __deepcopy__(self, memo: object) -> Place:
        """A copy of the model reports to the same patch."""
        return self
