"""Block numbers in diffusers, against the order in which the blocks run."""

import importlib
import inspect
import re

import pytest
import torch

pytest.importorskip("diffusers")

import diffusers
import tiny_pipelines
from tiny_pipelines import HEADS, sample

from int8_attention.kernel.policy import find_blocks

VIDEO, STEP, WORDS = torch.ones(1, 4, 2, 8, 8), torch.ones(1), torch.ones(1, 3, 32)


def unet(kind, **sizes):
    stages = {
        "down_block_types": (f"CrossAttnDownBlock{kind}", f"DownBlock{kind}"),
        "up_block_types": (f"UpBlock{kind}", f"CrossAttnUpBlock{kind}"),
    }
    return {"in_channels": 4, "block_out_channels": (32, 32), "cross_attention_dim": 32, **stages, **sizes}


LATTE = {"in_channels": 4, "cross_attention_dim": 128, "caption_channels": 32, "norm_type": "ada_norm_single"}
IN_TURNS = {
    "UNet3DConditionModel": (unet("3D", attention_head_dim=16), (VIDEO, STEP, WORDS)),
    "UNetMotionModel": (unet("Motion", transformer_layers_per_block=2), (VIDEO, STEP, WORDS.repeat(2, 1, 1))),
    "UNetSpatioTemporalConditionModel": (
        unet("SpatioTemporal", num_attention_heads=2, transformer_layers_per_block=2),
        (VIDEO.transpose(1, 2), STEP, WORDS[:, :1], torch.ones(1, 3)),
    ),
    "LatteTransformer3DModel": (
        {**HEADS, **LATTE, "num_layers": 11, "sample_size": 8, "patch_size": 2, "video_length": 2},
        (VIDEO, STEP, WORDS),
    ),
}
# What these models need beside their defaults.
NO_DEFAULT = {
    "DreamLiteTransformer2DModel": {"in_channels": 32},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [32, 32]},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2},
    "LuminaNextDiT2DModel": {"ffn_dim_multiplier": 1, "num_kv_heads": 32},
    "OmniGenTransformer2DModel": {"rope_scaling": {"short_factor": [1], "long_factor": [1]}},
    "Transformer2DModel": {"in_channels": 32},
    "TransformerTemporalModel": {"in_channels": 32},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}


def running_order(network, run):
    numbered, ran = find_blocks(network), []
    for name in numbered:
        network.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: ran.append(name))
    with torch.no_grad():
        run()
    return numbered, ran


@pytest.mark.parametrize("name", ["flux", "sana", "qwen_image", "ltx", "hunyuan_video", "sdxl"])
def test_blocks_are_numbered_in_running_order(name):
    pipeline = getattr(tiny_pipelines, name)()
    numbered, ran = running_order(pipeline.components.get("transformer") or pipeline.unet, lambda: sample(pipeline, 1))
    assert numbered == ran != []


@pytest.mark.parametrize("name", IN_TURNS)
def test_spatial_and_temporal_blocks_take_turns(name):
    sizes, inputs = IN_TURNS[name]
    model = getattr(diffusers, name)(**sizes).eval()
    numbered, ran = running_order(model, lambda: model(*inputs))
    assert numbered == ran and any("temp" in block or "motion" in block for block in numbered[:-2])


def test_every_transformers_lists_of_blocks_are_in_the_order_of_its_forward(request):
    """By where `forward` first names each list, since most of these models have no tiny pipeline."""
    if not request.config.getoption("release"):
        pytest.skip("a sweep, for --release")
    checked = 0
    for name, kind in vars(importlib.import_module("diffusers.models.transformers")).items():
        if not (inspect.isclass(kind) and issubclass(kind, diffusers.ModelMixin)):
            continue
        if name in IN_TURNS:
            continue
        defaults = {key: each.default for key, each in inspect.signature(kind.__init__).parameters.items()}
        depths = [key for key, n in defaults.items() if re.search("(layers|blocks)$", key) and type(n) is int and n > 2]
        with torch.device("meta"):
            blocks = find_blocks(kind(**dict.fromkeys(depths, 2) | NO_DEFAULT.get(name, {})))
        source = inspect.getsource(inspect.unwrap(kind.forward))
        lists = [block.split(".")[0] for block in blocks]
        if len(set(lists)) > 1:
            places = [source.index(f"self.{each}") for each in lists]
            assert places == sorted(places), name
            checked += 1
    assert checked > 20


def test_z_image_runs_its_noise_refiner_first():
    sizes = {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [8, 12, 12]}
    model = diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=1, **sizes).eval()
    numbered, ran = running_order(model, lambda: model([torch.randn(16, 1, 8, 8)], torch.ones(1), [torch.randn(8, 16)]))
    assert numbered == ran == ["noise_refiner.0", "context_refiner.0", "layers.0"]


def test_flux_3_keeps_its_blocks_in_lists_by_mode():
    with torch.device("meta"):
        model = diffusers.Flux3Transformer2DModel(num_layers=1, num_single_layers=1)
    by_mode = ["mode_blocks.image.0", "mode_blocks.image_cond.0"]
    assert find_blocks(model) == ["txt_mode_blocks.0", *by_mode, "single_transformer_blocks.0"]
    as_in_comfyui = torch.nn.Module()
    as_in_comfyui.content_mode_blocks, as_in_comfyui.txt_mode_blocks = model.mode_blocks, model.txt_mode_blocks
    assert find_blocks(as_in_comfyui) == [f"content_{name}" for name in by_mode]
