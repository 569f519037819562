"""Block numbers, layouts and padded prompts in further model families, on tiny instances of ComfyUI's classes."""

# ruff: noqa: C408

import pytest
from host import models
from host.patches import distance, routes, sample, stock

SD3 = dict(
    depth=3, in_channels=16, patch_size=2, adm_in_channels=768, input_size=None, num_patches=1024,
    pos_embed_max_size=32, qk_norm="rms",
    context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 192}},
)  # fmt: skip
QWEN = dict(num_layers=3, num_attention_heads=2, joint_attention_dim=4096)
LUMINA = dict(
    n_layers=3, dim=192, n_heads=2, n_kv_heads=1, in_channels=16, cap_feat_dim=4096, qk_norm=True,
    axes_dims=[32, 32, 32], axes_lens=[300, 512, 512],
)  # fmt: skip
LTX = dict(num_layers=3, attention_head_dim=64, num_attention_heads=2, cross_attention_dim=128)


@pytest.mark.parametrize(
    ("family", "config", "latent", "blocks", "calls_per_block"),
    [
        ("SD3", SD3, (1, 16, 12, 12), 3, 1),
        ("QwenImage", QWEN, (1, 16, 1, 12, 12), 3, 1),
        ("Lumina2", LUMINA, (1, 16, 12, 12), 7, 1),  # with four refiner blocks
        ("LTXV", LTX, (1, 128, 2, 6, 6), 3, 2),
    ],
)
def test_a_family_runs_and_its_last_block_is_known(comfy, monkeypatch, family, config, latent, blocks, calls_per_block):
    monkeypatch.setitem(models.CONFIGS, family, (family, config))
    work = models.workload(family, (latent, 16, 4096))
    if family == "SD3":
        work.model.model.diffusion_model.pos_embed.zero_()
    text, extras = work.positive[0]
    extras["attention_mask"] = text.new_tensor([[1] * 12 + [0] * 4]).long()

    result, summary = sample(comfy, work, {"steps": 1}, exact_blocks="-1, 99")
    assert routes(summary) == {"fast": (blocks - 1) * calls_per_block, "listed in exact_blocks": calls_per_block}
    assert summary["notes"] == [f"exact_blocks names 99, but the model has blocks 0 to {blocks - 1}."]
    assert summary["repeats"] == 0 and 0 < distance(result, stock(work, steps=1)) < 0.02
