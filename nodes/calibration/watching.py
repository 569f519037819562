"""Joins a calibration to any sampler run, and finds the runs that a latent came through."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context

from ...kernel.policy import Settings, find_blocks
from ..sampling.hook import KEY as ATTENTION_KEY
from ..sampling.hook import Hook
from ..schedules.profile import ModelId
from ..schedules.weights import fingerprint
from ..timing.history import checksum
from .calibrator import Calibrator
from .findings import Findings

KEY = "int8_calibration"
OVERRULED = "an INT8 Attention node after the calibration takes its calls, so bypass that node"


@dataclass(eq=False)
class Watch:
    """What an INT8_CALIBRATION link carries, and the wrapper of the sampler runs that it measures."""

    node: str | None
    settings: Settings
    on_progress: Callable[[Findings], None]

    def attach(self, model: Any) -> Any:
        """A clone that samples with stock attention, whatever INT8 Attention node came before."""
        clone = model.clone()
        for key in (ATTENTION_KEY, KEY):
            clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, key)
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, self._sample)
        return clone

    def _sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        guider, context = executor.class_obj, get_executing_context()
        patcher = guider.model_patcher
        blocks = find_blocks(patcher.get_model_object("diffusion_model"))
        findings = Findings(ModelId.of(patcher.model), len(blocks), {fingerprint(patcher)})
        calibrator = Calibrator(self.settings, findings, self.on_progress)
        overruled = patcher.wrappers[WrappersMP.OUTER_SAMPLE].get(ATTENTION_KEY)
        if obstacle := OVERRULED if overruled else Hook(blocks, calibrator).install(guider):
            findings.reasons.add(obstacle.rstrip("."))
            self.on_progress(findings)
        samples = executor(*args, **kwargs)
        run = Run(self, context and context.prompt_id, context and context.node_id, checksum(samples), findings)
        if RUNS and RUNS[-1].place == run.place:  # one node can sample many times, as for tiles
            findings.add(RUNS.pop().findings)
        RUNS.append(run)
        return samples


@dataclass(eq=False)
class Run:
    watch: Watch
    prompt: str | None
    sampler: str | None
    checksum: int
    findings: Findings

    @property
    def place(self) -> tuple[Watch, str | None, str | None]:
        return self.watch, self.prompt, self.sampler


# For the whole process, since a cached latent can outlive the cached output of the node that watched it being made.
RUNS: deque[Run] = deque(maxlen=64)


def findings_for(watch: Watch, samples: Any, upstream: Mapping[str, bool]) -> Findings | None:
    """What was measured on the way to a latent. `upstream` is as for the timer's runs."""
    if upstream and not any(upstream.values()):
        return None
    runs = [run for run in RUNS if run.watch.node == watch.node]
    wanted = checksum(samples)
    last = next((run for run in reversed(runs) if run.checksum == wanted), None)
    if last is not None:  # later runs had other seeds or settings
        watch, runs = last.watch, runs[: runs.index(last) + 1]
    on_the_way = (run for run in runs if run is last or not upstream or upstream.get(run.sampler or ""))
    by_sampler = {run.sampler: run.findings for run in on_the_way if run.watch is watch}
    total = None
    for findings in by_sampler.values():
        total = total or Findings(findings.model, findings.blocks)
        total.add(findings)
    return total
