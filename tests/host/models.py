"""ComfyUI's own Flux, Wan and SD1.5 with random weights. `python tests/host/models.py DIR` saves tiny ones."""

# ruff: noqa: C408

import sys
from dataclasses import dataclass
from pathlib import Path

import torch

FLUX = dict(
    image_model="flux", hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2, axes_dim=[16, 56, 56],
    patch_size=2, in_channels=16, out_channels=16, mlp_ratio=4.0, context_in_dim=4096, vec_in_dim=768, theta=10000,
    qkv_bias=True, guidance_embed=True,
)  # fmt: skip
WAN = dict(image_model="wan2.1", model_type="t2v", dim=256, ffn_dim=512, num_heads=2, num_layers=2)
SD15 = dict(
    image_size=32, in_channels=4, out_channels=4, model_channels=320, channel_mult=[1], num_res_blocks=[1],
    transformer_depth=[1], transformer_depth_middle=1, transformer_depth_output=[1, 1], context_dim=768,
    use_spatial_transformer=True, legacy=False, use_linear_in_transformer=False, adm_in_channels=None,
    use_temporal_attention=False,
)  # fmt: skip
CONFIGS = {"flux": ("Flux", FLUX), "wan": ("WAN21_T2V", WAN), "sd15": ("SD15", SD15)}

# The latent's shape, and the prompt's tokens and width.
TINY = {"flux": ((1, 16, 16, 16), 16, 4096), "wan": ((1, 16, 2, 12, 12), 16, 4096), "sd15": ((1, 4, 8, 8), 77, 768)}
REAL = {"flux": ((1, 16, 128, 128), 512, 4096), "wan": ((1, 16, 21, 60, 104), 512, 4096)}


@dataclass
class Workload:
    model: object
    positive: list
    negative: list
    latent: dict

    def sample(self, model=None, steps=4, cfg=1.0, sampler="euler", seed=0, denoise=1.0, **options):
        """KSampler's LATENT, from `model` (a patched clone) or else the plain model."""
        import nodes

        arguments = (seed, steps, cfg, sampler, "simple", self.positive, self.negative, self.latent, denoise)
        with torch.inference_mode():
            return nodes.common_ksampler(model or self.model, *arguments, **options)[0]


def build(name, device="cpu", dtype=torch.float32, **settings):
    import comfy.ldm.flux.model

    family, defaults = CONFIGS[name]
    if name == "flux" and "txt_ids_dims" in comfy.ldm.flux.model.FluxParams.__annotations__:
        defaults = {**defaults, "txt_ids_dims": []}
    return build_family(family, {**defaults, **settings}, device, dtype)


def build_family(family, settings, device="cpu", dtype=torch.float32):
    """ComfyUI's model object for the class of that name, made and filled on `device`."""
    import comfy.supported_models

    config = getattr(comfy.supported_models, family)(dict(settings))
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, device=torch.device(device))
    fill(model.diffusion_model, device)
    return model


def fill(network, device="cpu"):
    """ComfyUI leaves the weights uninitialized."""
    generator = torch.Generator(device).manual_seed(0)
    for key, weight in network.named_parameters():
        if key.endswith("modulation") or "scale_shift" in key:
            weight.data.normal_(std=0.3, generator=generator)
        elif weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5, generator=generator)
        else:
            weight.data.fill_(0 if key.endswith("bias") else 1)
    for key, buffer in network.named_buffers():
        if key == "rope.inv_freq":
            buffer.copy_(10000 ** -(torch.arange(len(buffer)) / len(buffer)))
        elif key == "pos_embed":
            buffer.zero_()


def workload(name, sizes, dtype=None, **settings):
    """A model on ComfyUI's device, in bf16 on a GPU and fp32 on a CPU, with all that a sampler needs."""
    import comfy.model_management
    import comfy.model_patcher

    device = comfy.model_management.get_torch_device()
    model = build(name, device, dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16), **settings)
    shape, tokens, width = sizes
    return Workload(
        comfy.model_patcher.ModelPatcher(model, load_device=device, offload_device=device),
        conditioning(tokens, width, seed=1),
        conditioning(tokens, width, seed=2),
        {"samples": torch.zeros(shape)},
    )


def tiny(name, **settings):
    return workload(name, TINY[name], **settings)


def real_width(name, blocks=2):
    """Flux at 1024 x 1024 (24 heads, 4608 tokens) or Wan 1.3B at 480p and 81 frames (12 heads, 32760 tokens)."""
    if name == "flux":
        double = max(1, blocks // 3)
        return workload(
            name, REAL[name], hidden_size=3072, num_heads=24, depth=double, depth_single_blocks=blocks - double
        )
    return workload(name, REAL[name], dim=1536, ffn_dim=8960, num_heads=12, num_layers=blocks)


def conditioning(tokens, width, seed):
    generator = torch.Generator().manual_seed(seed)
    text, pooled = torch.randn(1, tokens, width, generator=generator), torch.randn(1, 768, generator=generator)
    return [[text, {"pooled_output": pooled}]]


def save(name, path, **settings):
    """Writes a checkpoint for UNETLoader."""
    from safetensors.torch import save_file

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(build(name, dtype=torch.float16, **settings).diffusion_model.state_dict(), path)


if __name__ == "__main__":
    import comfyui

    comfyui.start(cpu=True)
    for name in CONFIGS:
        save(name, Path(sys.argv[1]) / f"tiny_{name}.safetensors")
