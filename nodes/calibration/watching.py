"""Joins a calibration to any sampler run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...kernel.policy import Settings, find_blocks
from ..provenance import History
from ..sampling.hook import KEY as ATTENTION_KEY
from ..sampling.hook import Hook
from ..sampling.patch import Patch
from ..schedules.profile import ModelId
from ..schedules.weights import fingerprint
from .calibrator import Calibrator
from .findings import Findings

KEY = "int8_calibration"
OVERRULED = "an INT8 Attention node after the calibration takes its calls. Bypass that node."
RUNS: History[Findings] = History(limit=256)


@dataclass(eq=False)
class Watch:
    """What an INT8_CALIBRATION link carries, and the wrapper of the sampler runs that it measures."""

    node: str | None
    settings: Settings
    on_progress: Callable[[Findings], None]  # after each guided prediction

    def attach(self, model: Any) -> Any:
        """A clone that samples with stock attention, whatever INT8 Attention node came before."""
        clone, earlier = model.clone(), model.get_wrappers(WrappersMP.OUTER_SAMPLE, ATTENTION_KEY)
        for key in (ATTENTION_KEY, KEY):
            clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, key)
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(self._sample, earlier))
        return clone

    def _sample(
        self, earlier: list[Patch], executor: Any, noise: Any, latent_image: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for patch in earlier:
            patch.give_way(self.node)
        guider = executor.class_obj
        patcher = guider.model_patcher
        blocks = find_blocks(patcher.get_model_object("diffusion_model"))
        findings = Findings(ModelId.of(patcher.model), len(blocks), {fingerprint(patcher)})
        calibrator = Calibrator(self.settings, findings)
        hook = Hook(blocks, calibrator)
        if patcher.wrappers[WrappersMP.OUTER_SAMPLE].get(ATTENTION_KEY):
            hook.obstacle = OVERRULED
        else:
            hook.install(guider)

        def so_far() -> Findings:
            findings.reasons |= {row["reason"].rstrip(".") for row in calibrator.tally.calls()["declined"]}
            findings.obstacle = hook.obstacle  # the hook meets some only once the model is loaded
            return findings

        def predict(executor: Any, *args: Any, **kwargs: Any) -> Any:
            prediction = executor(*args, **kwargs)
            self.on_progress(so_far())
            return prediction

        wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {})
        wrappers.setdefault(WrappersMP.PREDICT_NOISE, {})[KEY] = [predict]
        samples = executor(noise, latent_image, *args, **kwargs)
        RUNS.add(self, latent_image, samples, so_far())
        return samples
