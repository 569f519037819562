"""ComfyUI in this process with the pack, and its Flux and Wan with random weights. Both come from tests/host."""

from typing import Any

import torch
from host import models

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

    def probe_without_flash(self) -> None:
        self._comfyui.module("kernel.policy.probe").BACKENDS.remove(torch.nn.attention.SDPBackend.FLASH_ATTENTION)

    def workload(self, name: str, blocks: int) -> Any:
        return tiny_workload(name) if self.tiny else models.real_width(name, blocks)


def tiny_workload(name: str) -> Any:
    sizes, settings = TINY[name]
    return models.workload(name, sizes, **settings)
