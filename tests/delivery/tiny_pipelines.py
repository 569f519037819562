"""Real diffusers pipelines with tiny random models."""

import diffusers
import tokenizers
import torch
import transformers

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}


def flux():
    torch.manual_seed(0)
    text = {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    clip = transformers.CLIPTextConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, **text
    )
    t5 = transformers.T5Config(d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, **text)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(16, 24, 24),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), latent_channels=1, norm_num_groups=2, shift_factor=0.0)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=_tokenizer(),
        transformer=transformer.eval(),
    )


def sana():
    torch.manual_seed(0)
    gemma = transformers.Gemma2Config(
        vocab_size=4,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
    )
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_attention_heads=7,
        attention_head_dim=32,
        num_cross_attention_heads=2,
        cross_attention_head_dim=112,
        cross_attention_dim=224,
        caption_channels=32,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return diffusers.SanaPipeline(_tokenizer(), transformers.Gemma2Model(gemma).eval(), None, transformer, scheduler)


def wan():
    """Wan 2.2, whose second transformer takes the last two of four steps."""
    torch.manual_seed(0)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    experts = {"transformer": wan_transformer(), "transformer_2": wan_transformer(), "boundary_ratio": 0.6}
    return diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, **experts)


def wan_transformer(layers=1):
    return diffusers.WanTransformer3DModel(**HEADS, text_dim=32, freq_dim=32, ffn_dim=32, num_layers=layers).eval()


def helios_transformer():
    sizes = {"text_dim": 32, "freq_dim": 32, "ffn_dim": 32, "rope_dim": (24, 20, 20)}
    return diffusers.HeliosTransformer3DModel(**HEADS, **sizes, num_layers=1).eval()


def wan_vae():
    return diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval()


def qwen_image():
    torch.manual_seed(0)
    transformer = diffusers.QwenImageTransformer2DModel(
        **HEADS, num_layers=2, joint_attention_dim=32, axes_dims_rope=(16, 24, 24)
    )
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, transformer.eval()
    )


def ltx():
    torch.manual_seed(0)
    transformer = diffusers.LTXVideoTransformer3DModel(
        **HEADS, in_channels=8, out_channels=8, cross_attention_dim=128, num_layers=1, caption_channels=32
    )
    return diffusers.LTXPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, transformer.eval())


def hunyuan_video():
    torch.manual_seed(0)
    sizes = {"text_embed_dim": 32, "pooled_projection_dim": 32, "rope_axes_dim": (16, 24, 24)}
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        **HEADS, **sizes, num_layers=1, num_single_layers=1, num_refiner_layers=1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.HunyuanVideoPipeline(None, None, transformer.eval(), None, scheduler, None, None)


def sdxl():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(1, 2),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
        cross_attention_dim=32,
        sample_size=16,
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(None, None, None, None, None, unet.eval(), scheduler)


def sample(pipeline, steps=4):
    """The latent of one seeded run, with one model call a step."""
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    options = _options(pipeline, generator)
    return pipeline(num_inference_steps=steps, generator=generator, output_type="latent", **options)[0]


def _options(pipeline, generator):
    denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
    words = torch.randn(1, 24, 32, generator=generator).to(denoiser.device, denoiser.dtype)
    padding = (torch.arange(24, device=denoiser.device) < 17)[None].long()
    prompt = {"prompt": "a cat", "max_sequence_length": 40}
    sana_size = {"height": 512, "width": 512, "use_resolution_binning": False}
    picture = {"prompt_embeds": words, "height": 128, "width": 128}
    video, pooled = picture | {"num_frames": 9, "guidance_scale": 1}, {"pooled_prompt_embeds": words[:, 0]}
    return {
        "FluxPipeline": prompt | {"height": 32, "width": 32},
        "SanaPipeline": prompt | sana_size | {"complex_human_instruction": None},
        "WanPipeline": video,
        "QwenImagePipeline": picture | {"prompt_embeds_mask": padding, "true_cfg_scale": 1},
        "LTXPipeline": video | {"prompt_attention_mask": padding},
        "HunyuanVideoPipeline": video | pooled | {"prompt_attention_mask": padding},
        "StableDiffusionXLPipeline": picture | pooled | {"guidance_scale": 1},
    }[type(pipeline).__name__]


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "other": 1, "a": 2, "cat": 3}, "other"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", model_max_length=77)
