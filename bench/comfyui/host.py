"""ComfyUI in this process with the pack, and its Flux and Wan with random weights. Both come from tests/host."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from host import models

from ..meters import Stopwatch

# The latent's shape, the prompt's tokens and width; and the settings.
TINY = {
    "flux": (((1, 16, 8, 8), 16, 4096), {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}),
    "wan": (((1, 16, 2, 8, 8), 16, 4096), {"dim": 128, "ffn_dim": 128, "num_heads": 1, "num_layers": 1}),
}


class Host:
    def __init__(self, comfyui: Any, tiny: bool) -> None:
        """`comfyui` is what the tests' `comfyui.load` returns."""
        import comfy.model_management

        self._comfyui, self.tiny = comfyui, tiny
        self.device: torch.device = comfy.model_management.get_torch_device()

    def patched(self, node: str, model: Any, **widgets: Any) -> Any:
        return self._comfyui.run(node, model=model, **widgets)[0]

    def int8(self, model: Any, **widgets: Any) -> Any:
        return self.patched("Int8Attention", model, engine="reference" if self.tiny else "auto", **widgets)

    def summary(self) -> dict[str, Any]:
        """What the node said after the latest sampler."""
        return self._comfyui.last_event("summary")

    def probe_without_flash(self) -> None:
        self._comfyui.module("kernel.policy.probe").BACKENDS.remove(torch.nn.attention.SDPBackend.FLASH_ATTENTION)

    def workload(self, name: str, blocks: int) -> Any:
        return tiny_workload(name) if self.tiny else models.real_width(name, blocks)


def tiny_workload(name: str) -> Any:
    sizes, settings = TINY[name]
    return models.workload(name, sizes, **settings)


def timed(model: Any, watch: Stopwatch) -> Any:
    """A clone that runs `watch` from a sampler's first step to the end of its last, without the model's loading."""

    def around(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with watch:
            return executor(*args, **kwargs)

    clone = model.clone()
    clone.add_wrapper_with_key("sampler_sample", "benchmark", around)
    return clone


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A full collection takes longer than all that is measured here."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
