"""Tiny instances of the model families that people run, on ComfyUI's own classes with random weights."""

# ruff: noqa: C408

from types import SimpleNamespace

import pytest
import torch

from . import models

WAN = dict(models.WAN, num_layers=4, text_dim=64)
FLUX = dict(models.FLUX, txt_ids_dims=[], context_in_dim=64)
QWEN = dict(image_model="qwen_image", num_layers=4, num_attention_heads=2, joint_attention_dim=64)
VIDEO, IMAGE, FRAME = (1, 16, 3, 12, 12), (1, 16, 16, 16), (1, 16, 1, 16, 16)
PADDED = dict(attention_mask=torch.tensor([[1] * 12 + [0] * 4]))


def noise(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def family(host_class, config, latent, tokens=16, width=64, **conditioning):
    return host_class, config, latent, tokens, width, conditioning


START_IMAGE = dict(concat_latent_image=noise(*VIDEO), concat_mask=torch.ones(1, 1, 3, 12, 12))
POSE = dict(pose_video_latent=noise(1, 16, 2, 12, 12))
# fmt: off
FAMILIES = {
    "wan_t2v": family("WAN21_T2V", WAN, VIDEO),
    "wan22_i2v": family("WAN21_T2V", dict(WAN, in_dim=36), VIDEO, **START_IMAGE),
    "wan21_i2v": family(
        "WAN21_I2V", dict(WAN, in_dim=36, model_type="i2v"), VIDEO, **START_IMAGE,
        clip_vision_output=SimpleNamespace(penultimate_hidden_states=noise(1, 257, 1280))),
    "wan_vace": family("WAN21_Vace", dict(WAN, model_type="vace", vace_layers=2, vace_in_dim=96), VIDEO),
    "wan_s2v": family(
        "WAN22_S2V", dict(WAN, model_type="s2v", audio_inject_layers=[0, 2]), VIDEO,
        audio_embed=noise(1, 25, 1024, 12), reference_latents=[noise(1, 16, 1, 12, 12)]),
    "wan_animate": family("WAN22_Animate", dict(WAN, model_type="animate", in_dim=36, num_layers=5), VIDEO, **POSE),
    "wan_animate2": family("WAN_Animate2", dict(WAN, model_type="animate2", in_dim=36), VIDEO, **POSE),
    "wan_causal": family("WAN21_CausalAR_T2V", dict(WAN, causal_ar=True), VIDEO),
    "ltx": family(
        "LTXV", dict(num_layers=3, attention_head_dim=64, num_attention_heads=2, cross_attention_dim=128,
                     caption_channels=64), (1, 128, 2, 6, 6), **PADDED),
    "ltx2": family(
        "LTXAV", dict(image_model="ltxav", num_layers=4, num_attention_heads=2, audio_num_attention_heads=2,
                      cross_attention_dim=256, audio_cross_attention_dim=128, caption_channels=64,
                      connector_num_layers=1, connector_num_attention_heads=2, connector_attention_head_dim=32,
                      use_middle_indices_grid=True, causal_temporal_positioning=True, rope_type="split"),
        [(1, 128, 3, 6, 6), (1, 8, 20, 16)], width=128),
    "h3": family(
        "MiniMaxH3", dict(image_model="minimax_h3", hidden_size=256, num_layers=4, num_attention_heads=4,
                          ffn_hidden_size=256, text_dim=64, time_embed_hidden_size=64, time_embed_dim=64),
        [(1, 24, 2, 12, 12), (1, 32, 2, 10)]),
    "hv15": family(
        "HunyuanVideo15", dict(image_model="hunyuan_video", in_channels=65, out_channels=32, vec_in_dim=None,
                               context_in_dim=64, hidden_size=256, mlp_ratio=2.0, num_heads=2, depth=4,
                               depth_single_blocks=0, axes_dim=[16, 56, 56], theta=256, patch_size=[1, 1, 1],
                               qkv_bias=True, guidance_embed=False, byt5=False, meanflow=False,
                               use_cond_type_embedding=True, vision_in_dim=1152, meanflow_sum=True),
        (1, 32, 2, 8, 8), **PADDED),
    "qwen": family("QwenImage", QWEN, FRAME, **PADDED),
    "qwen_edit": family(
        "QwenImage", QWEN, FRAME, reference_latents=[noise(*FRAME)], reference_latents_method="index_timestep_zero"),
    "kontext": family("Flux", FLUX, IMAGE, reference_latents=[noise(*IMAGE)]),
    "flux2": family(
        "Flux2", dict(FLUX, image_model="flux2", axes_dim=[32] * 4, mlp_ratio=3.0, in_channels=128, out_channels=128,
                      patch_size=1, global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False,
                      default_ref_method="index", ref_index_scale=10.0, txt_ids_dims=[3], vec_in_dim=None),
        (1, 128, 8, 8), reference_latents=[noise(1, 128, 8, 8)]),
    "zimage": family(
        "ZImage", dict(image_model="lumina2", n_layers=4, dim=256, n_heads=2, n_kv_heads=2, in_channels=16,
                       cap_feat_dim=64, qk_norm=True, axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512],
                       rope_theta=256.0, z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32), IMAGE),
    "lumina2": family(
        "Lumina2", dict(n_layers=3, dim=192, n_heads=2, n_kv_heads=1, in_channels=16, cap_feat_dim=64, qk_norm=True,
                        axes_dims=[32, 32, 32], axes_lens=[300, 512, 512]), IMAGE, **PADDED),
    "chroma": family(
        "Chroma", dict({key: FLUX[key] for key in FLUX if key != "guidance_embed"}, image_model="chroma",
                       in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=64, n_layers=2), IMAGE),
    "krea2": family(
        "Krea2", dict(image_model="krea2", features=256, txtdim=64, heads=2, kvheads=1, layers=4, txtheads=2,
                      txtkvheads=2), FRAME, width=64 * 12),
    "sdxl": family(
        "SDXL", dict(models.SD15, model_channels=64, channel_mult=[1, 2], num_res_blocks=[1, 1],
                     transformer_depth=[0, 2], transformer_depth_middle=2, transformer_depth_output=[0, 0, 2, 2],
                     context_dim=64, use_linear_in_transformer=True, adm_in_channels=2304, num_classes="sequential"),
        (1, 4, 16, 16), tokens=77),
    "sd35_medium": family(
        "SD3", dict(depth=3, in_channels=16, patch_size=2, adm_in_channels=768, input_size=None, num_patches=1024,
                    pos_embed_max_size=32, qk_norm="rms", x_block_self_attn_layers=[0],
                    context_embedder_config=dict(target="torch.nn.Linear",
                                                 params=dict(in_features=64, out_features=192))), IMAGE),
    "pixart": family(
        "PixArtSigma", dict(image_model="pixart_sigma", input_size=64, hidden_size=144, num_heads=2, depth=2,
                            caption_channels=64, model_max_length=16, pe_interpolation=1), (1, 4, 34, 34)),
    "hy3d2": family(
        "Hunyuan3Dv2", dict(image_model="hunyuan3d2", context_in_dim=64, hidden_size=128, num_heads=2, depth=2,
                            depth_single_blocks=2), (1, 64, 96)),
    "hy3d21": family(
        "Hunyuan3Dv2_1", dict(image_model="hunyuan3d2_1", context_dim=64, hidden_size=256, num_heads=2, depth=3,
                              num_moe_layers=0), (1, 64, 96)),
    "ace15": family(
        "ACEStep15", dict(audio_model="ace1.5", hidden_size=256, text_hidden_dim=64, num_dit_layers=4,
                          num_lyric_layers=1, num_timbre_layers=1, num_tokenizer_layers=1, num_heads=2, num_kv_heads=1,
                          intermediate_size=256, fsq_dim=256, encoder_hidden_size=256, encoder_intermediate_size=256,
                          encoder_num_heads=2), (1, 64, 100), conditioning_lyrics=noise(1, 8, 64)),
    "seedvr2": family(
        "SeedVR2", dict(image_model="seedvr2", norm_eps=1e-5, num_layers=2, mlp_type="swiglu", vid_dim=256, heads=2,
                        mm_layers=1, txt_in_dim=64, vid_out_norm=True), FRAME, condition=noise(1, 17, 1, 16, 16)),
    "ernie": family(
        "ErnieImage", dict(image_model="ernie", hidden_size=256, num_attention_heads=2, num_layers=4,
                           ffn_hidden_size=256, text_in_dim=64), (1, 128, 8, 8)),
    "anima": family(
        "Anima", dict(image_model="anima", max_img_h=240, max_img_w=240, max_frames=128, in_channels=16,
                      out_channels=16, patch_spatial=2, patch_temporal=1, model_channels=256, num_blocks=4,
                      num_heads=2, crossattn_emb_channels=64, pos_emb_cls="rope3d", use_adaln_lora=True), FRAME),
    "triposplat": family(
        "TripoSplat", dict(image_model="triposplat", q_token_length=96, model_channels=128, cond_channels=64,
                           num_blocks=2), [(1, 96, 16), (1, 1, 5)]),
}
# fmt: on


def workload(name):
    """On the CPU, in float32. Skips the test where this ComfyUI lacks the family."""
    from comfy import model_patcher, supported_models

    host_class, settings, latent, tokens, width, extras = FAMILIES[name]
    if not hasattr(supported_models, host_class):
        pytest.skip(f"this ComfyUI has no {host_class}")
    model, cpu = models.build_family(host_class, settings), torch.device("cpu")
    for key, weight in model.diffusion_model.named_parameters():
        if name == "krea2" and key.endswith((".scale", "mod.lin")):  # it adds 1 to these; left at 1, it is chaotic
            weight.data.zero_()
    if isinstance(latent, list):
        from comfy.nested_tensor import NestedTensor

        samples = NestedTensor([torch.zeros(shape) for shape in latent])
    else:
        samples = torch.zeros(latent)
    prompts = ([[noise(1, tokens, width, seed=seed), {"pooled_output": noise(1, 768), **extras}]] for seed in (1, 2))
    return models.Workload(model_patcher.ModelPatcher(model, cpu, cpu), *prompts, {"samples": samples})
