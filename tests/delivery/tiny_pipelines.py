"""Real diffusers pipelines with tiny random models."""

import diffusers
import tokenizers
import torch
import transformers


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


def sample(pipeline, steps=4):
    """The latent of one seeded run."""
    options = {"height": 32, "width": 32, "max_sequence_length": 40}
    if isinstance(pipeline, diffusers.SanaPipeline):
        options |= {"height": 512, "width": 512, "use_resolution_binning": False, "complex_human_instruction": None}
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=steps, generator=generator, output_type="latent", **options).images


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "other": 1, "a": 2, "cat": 3}, "other"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", model_max_length=77)
