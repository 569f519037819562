"""ComfyUI in this process, and its own Flux and Wan with random weights."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[2]
FLUX = {
    "image_model": "flux", "axes_dim": [16, 56, 56], "patch_size": 2, "in_channels": 16, "out_channels": 16,
    "mlp_ratio": 4.0, "context_in_dim": 4096, "vec_in_dim": 768, "theta": 10000, "qkv_bias": True,
    "guidance_embed": True, "txt_ids_dims": [],
}  # fmt: skip


@dataclass
class Workload:
    model: Any
    prompt: list[Any]
    latent: torch.Tensor

    def sample(self, model: Any, steps: int) -> None:
        import comfy.sample

        noise, prompt = comfy.sample.prepare_noise(self.latent, 0), self.prompt
        arguments = (steps, 1.0, "euler", "simple", prompt, prompt, self.latent)
        with torch.inference_mode():
            comfy.sample.sample(model, noise, *arguments, disable_pbar=True, seed=0)


class Host:
    """A ComfyUI that has loaded the pack."""

    def __init__(self, tiny: bool) -> None:
        import comfy.model_management

        self.tiny = tiny
        self.device: torch.device = comfy.model_management.get_torch_device()

    @classmethod
    def start(cls, folder: Path, base: str, tiny: bool) -> "Host":
        sys.path.insert(0, str(folder))
        from comfy.cli_args import args

        args.cpu, args.base_directory, args.use_pytorch_cross_attention = not torch.cuda.is_available(), base, True
        import nodes

        if not asyncio.run(nodes.load_custom_node(str(ROOT))):
            raise SystemExit("ComfyUI could not load the pack: see the log above.")
        return cls(tiny)

    def patched(self, node: str, model: Any, **widgets: Any) -> Any:
        import nodes

        return nodes.NODE_CLASS_MAPPINGS[node].PREPARE_CLASS_CLONE(None).execute(model=model, **widgets)[0]

    def int8(self, model: Any, **widgets: Any) -> Any:
        return self.patched("Int8Attention", model, engine="reference" if self.tiny else "auto", **widgets)

    def probe_without_flash(self) -> None:
        import nodes

        policy = nodes.NODE_CLASS_MAPPINGS["Int8Attention"].kernel.policy
        policy.probe.BACKENDS.remove(torch.nn.attention.SDPBackend.FLASH_ATTENTION)

    def workload(self, name: str, blocks: int, tiny: bool = False) -> Workload:
        """Flux at 1024 x 1024 (24 heads, 4,608 tokens), or Wan 1.3B at 480p and 81 frames (12 heads, 32,760)."""
        from comfy import model_patcher, supported_models

        tiny = tiny or self.tiny
        heads = 1 if tiny else {"flux": 24, "wan": 12}[name]
        if name == "flux":
            depths = {"depth": blocks // 3, "depth_single_blocks": blocks - blocks // 3}
            config = supported_models.Flux({**FLUX, "hidden_size": 128 * heads, "num_heads": heads, **depths})
            latent = torch.zeros((1, 16, 8, 8) if tiny else (1, 16, 128, 128))
        else:
            sizes = {"dim": 128 * heads, "ffn_dim": 128 if tiny else 8960, "num_heads": heads, "num_layers": blocks}
            config = supported_models.WAN21_T2V({"image_model": "wan2.1", "model_type": "t2v", **sizes})
            latent = torch.zeros((1, 16, 2, 8, 8) if tiny else (1, 16, 21, 60, 104))
        config.set_inference_dtype(torch.float32 if self.device.type == "cpu" else torch.bfloat16, None)
        model = config.get_model({}, device=self.device)
        torch.manual_seed(0)
        for key, weight in model.diffusion_model.named_parameters():
            if weight.ndim == 1:
                weight.data.fill_(not key.endswith("bias"))
            else:
                weight.data.normal_(std=0.3 if key.endswith("modulation") else weight[0].numel() ** -0.5)
        prompt = [[torch.randn(1, 16 if tiny else 512, 4096), {"pooled_output": torch.randn(1, 768)}]]
        return Workload(model_patcher.ModelPatcher(model, self.device, self.device), prompt, latent)
