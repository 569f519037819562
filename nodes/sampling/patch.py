"""What an INT8 Attention node adds to a model: a wrapper around each of its sampler runs."""

import logging
from dataclasses import replace
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ...kernel.policy import Settings, find_blocks, puts_text_last
from ...kernel.policy.block_list import BlockList
from ...kernel.policy.effects import Asked
from ..host import send
from ..schedules.profile import Profile
from .hook import KEY, Hook
from .noise import NoiseRange
from .old_profiles import renumbered
from .sites import NoiseSettings, Sites
from .summary import Run, summarize

logger = logging.getLogger(__name__)


class Patch:
    """ComfyUI caches it with the node's output, so it serves many prompts. It keeps only the latest one's summary."""

    def __init__(
        self,
        node: str,
        settings: Settings,
        exact_blocks: BlockList,
        dense_blocks: BlockList,
        by_noise: NoiseSettings,
        warnings: list[str],
        earlier: list["Patch"],
    ) -> None:
        """`earlier` are the patches that it takes the place of."""
        self._node = node
        self._settings = settings
        self._exact_blocks = exact_blocks
        self._dense_blocks = dense_blocks
        self._by_noise = by_noise
        self._warnings = warnings
        self._replaces: list[Patch] = [patch for last in earlier for patch in (*last._replaces, last)]
        self._prompt: str | None = None
        self._runs: list[Run] = []
        self._replaced_by: str | None = None
        self._replacer = ""  # that node's kind

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        return self  # some packs copy a run's options deeply, and the wrappers are among them

    def __call__(
        self,
        executor: Any,
        noise: Tensor,
        latent_image: Tensor,
        sampler: Any,
        sigmas: Tensor,
        denoise_mask: Any = None,
        callback: Any = None,
        disable_pbar: bool = False,
        seed: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        for patch in (*self._replaces, self):
            patch._begin(None if patch is self else self._node)
        run, hook = self._join(executor.class_obj, sigmas, seed or 0)
        latent = executor(
            noise, latent_image, sampler, sigmas, denoise_mask, callback, disable_pbar, seed, *args, **kwargs
        )
        run.obstacle, run.replaced_backends = hook.obstacle, hook.replaced_backends
        run.finite = bool(latent.isfinite().all())
        run.log()
        self._runs.append(run)
        self._show("done")
        return latent

    def main_settings(self) -> dict[str, str]:
        """Those that the timing report gives advice on."""
        tolerance = self._settings.tolerance
        sparsity = tolerance if isinstance(tolerance, str) else "custom" if tolerance else "off"
        return {"precision": self._settings.precision, "sparsity": sparsity}

    def give_way(self, calibration: str | None) -> None:
        """Says that a sampler runs without this patch, because of the calibration node with that id."""
        for patch in (*self._replaces, self):
            patch._begin(calibration, "calibration")

    def _begin(self, replaced_by: str | None, kind: str = "INT8 Attention") -> None:
        context = get_executing_context()
        if context is None or context.prompt_id != self._prompt:
            self._prompt, self._runs, self._replaced_by = context and context.prompt_id, [], None
        if replaced_by is not None and replaced_by != self._replaced_by:
            self._replaced_by, self._replacer = replaced_by, kind
            self._show("done" if self._runs else "replaced")

    def _join(self, guider: Any, sigmas: Tensor, seed: int) -> tuple[Run, Hook]:
        patcher, by_noise, context = guider.model_patcher, self._by_noise, get_executing_context()
        network, sampler = patcher.get_model_object("diffusion_model"), context and context.node_id
        blocks = find_blocks(network)
        exact_blocks, dense_blocks = self._exact_blocks.resolve(len(blocks)), self._dense_blocks.resolve(len(blocks))
        mistakes = self._exact_blocks.warnings(len(blocks)) + self._dense_blocks.warnings(len(blocks))
        warnings = [*self._warnings, *mistakes]
        if isinstance(by_noise.schedule, Profile):
            profile, misfits = renumbered(by_noise.schedule, network, blocks)
            by_noise = replace(by_noise, schedule=profile)
            warnings += misfits + profile.warnings(patcher, sigmas.tolist(), sampler, by_noise.profile_scales)
        settings = replace(
            self._settings, exact_blocks=exact_blocks, dense_blocks=dense_blocks, text_last=puts_text_last(network)
        )
        # Looked up now, since a later node may have changed the shift.
        sites = Sites(settings, by_noise, NoiseRange(patcher.get_model_object("model_sampling")), sigmas.tolist(), seed)
        scales = "profile" if isinstance(by_noise.schedule, Profile) else "schedule"
        asked = Asked(settings.tolerance, scales if by_noise.schedule else None)
        names = {block: blocks[block] for block in exact_blocks}
        run = Run(sampler, len(sigmas) - 1, sites.window(), names, warnings, sites.tally, asked, bool(blocks))
        hook = Hook(blocks, sites)
        run.obstacle = hook.install(guider)
        wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {})
        wrappers.setdefault(WrappersMP.PREDICT_NOISE, {})[KEY] = [
            lambda *args, **kwargs: sites.count_step(*args, **kwargs)
        ]
        if mistakes:
            logger.warning("INT8 Attention: %s", " ".join(mistakes))
        if (mistakes or exact_blocks) and not self._runs:
            starting = {"status": "starting", "text": "Sampling.", "level": "warning" if warnings else "ok"}
            send("summary", self._node, {**summarize([run]), "replaced_by": None, **starting})
        return run, hook

    def _show(self, status: str) -> None:
        summary = summarize(self._runs)
        if self._replaced_by is not None:
            note = f"A later {self._replacer} node (#{self._replaced_by}) replaces this one for the samplers after it."
            summary["notes"].append(note)
            summary["text"] = summary["text"] if self._runs else note
        send("summary", self._node, {**summary, "status": status, "replaced_by": self._replaced_by})
