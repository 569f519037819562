"""Steps and runs in diffusers, and what an enabled model still allows."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from torch.nn import functional

pytest.importorskip("diffusers")

import diffusers
import tiny_pipelines
from tiny_pipelines import HEADS, sample

from int8_attention import kernel
from int8_attention.kernel import diffusers as int8
from int8_attention.kernel.calls import sdpa
from int8_attention.kernel.policy import Policy, engine, rules

REFERENCE = {"engine": "reference", "max_error": 0}
QUARTERS = [(step, (step / 4, (step + 1) / 4)) for step in range(4)]


@pytest.fixture
def steps(monkeypatch):
    """The step and its span, for the first attention of each model call."""
    seen, first, attend = [], {}, Policy.attend

    def watch(self, site, call):
        if first.setdefault("layer", site.layer) == site.layer:
            seen.append((site.step, site.span))
        return attend(self, site, call)

    monkeypatch.setattr(Policy, "attend", watch)
    return seen


@pytest.fixture
def wan():
    pipeline = tiny_pipelines.wan()
    return diffusers.WanPipeline(None, None, None, scheduler=pipeline.scheduler, transformer=pipeline.transformer)


def denoise(transformer, timestep):
    with torch.no_grad():
        return transformer(torch.ones(1, 16, 1, 8, 8), torch.as_tensor(timestep)[None], torch.ones(1, 4, 32))[0]


@pytest.mark.parametrize("scheduler", ["DDIMScheduler", "PNDMScheduler", "HeunDiscreteScheduler"])
def test_any_scheduler_has_steps(steps, scheduler):
    pipeline = tiny_pipelines.sdxl()
    pipeline.scheduler = getattr(diffusers, scheduler).from_config({"steps_offset": 1, "skip_prk_steps": True})
    int8.enable(pipeline, **REFERENCE, end_percent=0.25)
    sample(pipeline)
    assert list(dict.fromkeys(steps)) == QUARTERS


@pytest.mark.parametrize("name", ["DDPMWuerstchenScheduler", "SCMScheduler", "EulerDiscreteScheduler", "DDIMScheduler"])
def test_a_timestep_of_0_is_a_step_only_where_the_model_is_called_with_it(name):
    scheduler = getattr(diffusers, name)()
    scheduler.set_timesteps(2)
    assert scheduler.timesteps[-1] == 0 and int8.steps.Loop(int8.steps.Timestep(), scheduler).count == 2


def test_two_experts_and_two_prompts_count_one_schedule(steps):
    pipeline = tiny_pipelines.wan()
    int8.enable(pipeline, **REFERENCE, end_percent=0.25)
    prompts = dict(zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, 8, 32), strict=True))
    pipeline(**prompts, height=32, width=32, num_frames=1, num_inference_steps=4, output_type="latent")
    assert steps == sorted(2 * QUARTERS)


def test_a_hand_written_loop_goes_by_the_pipelines_scheduler_and_may_start_partway(wan, steps):
    patch = int8.enable(wan, **REFERENCE, sparsity="balanced")
    wan.scheduler.set_timesteps(4)
    for first in (0, 0, 2):
        for timestep in wan.scheduler.timesteps[first:]:
            denoise(wan.transformer, timestep)
    assert steps == QUARTERS + QUARTERS + QUARTERS[2:] and "4 of 4 calls" in patch.summary()


def test_a_loop_without_a_scheduler_goes_by_its_timesteps_and_says_so(wan, steps):
    patch = int8.enable(wan.transformer, **REFERENCE, start_percent=0.5)
    for timestep in 2 * [1000.0, 750.0, 500.0, 250.0]:
        denoise(wan.transformer, timestep)
    assert [(step, start) for step, (start, _) in steps] == 2 * [(step, step / 4) for step in range(4)]
    assert "4 of 8 calls" in patch.summary() and "No scheduler was found" in patch.summary()


def test_a_scheduler_may_keep_its_timesteps_in_a_list(wan, steps):
    int8.enable(wan, engine="reference")
    wan.scheduler.timesteps = [1000, 750, 500, 250]
    for timestep in wan.scheduler.timesteps:
        denoise(wan.transformer, timestep)
    assert steps == QUARTERS


def test_a_video_from_a_picture_starts_at_step_0_where_its_mean_timestep_is_a_later_steps(steps):
    pipeline = diffusers.LTXImageToVideoPipeline(**tiny_pipelines.ltx().components)
    int8.enable(pipeline, engine="reference")
    prompt = {"prompt_embeds": torch.randn(1, 8, 32), "prompt_attention_mask": torch.ones(1, 8), "guidance_scale": 1}
    sizes = {"height": 64, "width": 64, "num_frames": 25, "output_type": "latent"}
    pipeline(latents=torch.randn(1, 16, 8), num_inference_steps=4, **prompt, **sizes)
    assert steps == QUARTERS


def test_a_subclass_that_hides_its_timestep_goes_by_the_schedulers_count(steps):
    class Hiding(diffusers.UNet2DConditionModel):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords)

    pipeline = tiny_pipelines.sdxl()
    pipeline.unet.__class__ = Hiding
    assert not int8.timestep_arguments(pipeline.unet)
    patch = int8.enable(pipeline, **REFERENCE, start_percent=0.5)
    for _ in range(2):
        sample(pipeline)
    assert steps == 2 * QUARTERS and "16 of 32 calls" in patch.summary()
    with pytest.raises(ValueError, match="takes no timestep"):
        int8.enable(pipeline.unet, start_percent=0.5)


@pytest.mark.parametrize("whole", [True, False])
def test_a_loop_that_calls_forward_itself_goes_by_the_schedulers_count_or_is_told(wan, whole):
    patch = int8.enable(wan if whole else wan.transformer, **REFERENCE, start_percent=0.5)
    wan.scheduler.set_timesteps(4)
    for timestep in wan.scheduler.timesteps:
        noise = denoise(wan.transformer.forward, timestep)
        wan.scheduler.step(noise, timestep, noise)
    assert ("4 of 8 calls" if whole else "No timestep was seen") in patch.summary()
    assert copy.deepcopy(patch).summary() == patch.summary()


def test_a_video_in_chunks_has_steps_and_one_summary(steps):
    network, vae = tiny_pipelines.helios_transformer(), tiny_pipelines.wan_vae()
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1])
    pipeline = diffusers.HeliosPipeline(None, None, vae, scheduler, network)
    patch = int8.enable(pipeline, **REFERENCE, end_percent=0.25)
    sizes = {"height": 64, "width": 64, "num_frames": 66, "guidance_scale": 1.0, "output_type": "latent"}
    for _ in range(2):
        pipeline(prompt_embeds=torch.randn(1, 8, 32), num_inference_steps=4, **sizes)
        assert "4 of 16 calls" in patch.summary()
    assert steps == 4 * QUARTERS


def test_each_stage_of_a_pyramid_has_its_own_steps(steps):
    network, vae = tiny_pipelines.helios_transformer(), tiny_pipelines.wan_vae()
    scheduler = diffusers.HeliosDMDScheduler(gamma=0.3)  # the default's noise has a singular covariance
    pipeline = diffusers.HeliosPyramidPipeline(None, None, vae, scheduler, network, is_distilled=True)
    int8.enable(pipeline, **REFERENCE, sparsity="balanced")
    sizes = {"height": 64, "width": 64, "num_frames": 33, "guidance_scale": 1.0, "output_type": "latent"}
    pipeline(prompt_embeds=torch.randn(1, 8, 32), pyramid_num_inference_steps_list=[2, 2, 2], **sizes)
    assert steps == 3 * [(0, (0, 0.5)), (1, (0.5, 1))]


def test_a_chunk_that_starts_with_finished_frames_starts_at_step_0(steps):
    network = diffusers.SkyReelsV2Transformer3DModel(**HEADS, text_dim=32, freq_dim=32, ffn_dim=32, num_layers=1)
    vae = tiny_pipelines.wan_vae()
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8)
    pipeline = diffusers.SkyReelsV2DiffusionForcingPipeline(None, None, network.eval(), vae, scheduler)
    patch = int8.enable(pipeline, **REFERENCE, end_percent=0.25)
    chunks = {"num_frames": 13, "base_num_frames": 9, "overlap_history": 5, "addnoise_condition": 20}
    sizes = {"height": 32, "width": 32, "guidance_scale": 1.0, "output_type": "latent"}
    pipeline(None, prompt_embeds=torch.randn(1, 8, 32), num_inference_steps=4, **chunks, **sizes)
    assert steps == 2 * QUARTERS and "4 of 16 calls" in patch.summary()


@pytest.mark.parametrize("how", ["copied", "pickled", "from_pipe", "bare"])
def test_a_model_follows_whichever_pipeline_calls_it(wan, steps, how):
    int8.enable(wan.transformer if how == "bare" else wan, engine="reference", sparsity="balanced")
    wanted, transformer = sample(wan), wan.transformer
    if how == "pickled":
        torch.save(transformer, file := io.BytesIO())
        transformer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    other = diffusers.WanPipeline(None, None, None, scheduler=copy.deepcopy(wan.scheduler), transformer=transformer)
    other = copy.deepcopy(wan) if how == "copied" else other
    assert torch.equal(sample(other), wanted) and steps == 2 * QUARTERS
    int8.disable(other)
    assert not torch.equal(sample(other), wanted) and len(steps) == 8


def test_an_enabled_model_keeps_no_pipeline_alive():
    pipeline = tiny_pipelines.flux()
    int8.enable(pipeline, **REFERENCE)
    sample(pipeline, steps=1)
    transformer, encoder = pipeline.transformer, weakref.ref(pipeline.text_encoder_2)
    del pipeline
    gc.collect()
    assert encoder() is None and "_int8_parts" in vars(transformer)


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("ours_goes_first", [False, True])
@pytest.mark.parametrize("other", ["cache", "accelerate"])
def test_other_hooks_come_and_go_in_any_order(wan, other, ours_first, ours_goes_first):
    network = wan.transformer
    if other == "cache":
        cache = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 0)
        add, remove = (lambda: network.enable_cache(cache)), network.disable_cache
    else:
        hooks = pytest.importorskip("accelerate.hooks")
        add = functools.partial(hooks.add_hook_to_module, network.blocks[0].attn1, hooks.ModelHook())
        remove = functools.partial(hooks.remove_hook_from_module, network, recurse=True)
    ours_first or add()
    patch = int8.enable(wan, **REFERENCE)
    ours_first and add()
    ours_goes_first or remove()
    denoise(network, 500)
    int8.disable(wan)
    ours_goes_first and remove()
    denoise(network, 400)
    attention = network.blocks[0].attn1
    assert patch.int8_calls == 2 and attention.forward.__self__ is attention and not network._forward_pre_hooks


@pytest.mark.parametrize("compiled", [False, True])
def test_the_settings_hold_with_our_function_in_torchs_place(wan, monkeypatch, compiled):
    wanted = denoise(wan.transformer, 500)
    monkeypatch.setattr(sdpa, "_on_a_card", lambda tensor: True)
    monkeypatch.setattr(sdpa, "is_faster", lambda *_, **__: True)
    monkeypatch.setattr(sdpa, "attention", engine.reference_attention)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", kernel.scaled_dot_product_attention)
    patch = int8.enable(wan, **REFERENCE, exact_blocks=[0])
    if compiled:
        wan.transformer.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(denoise(wan.transformer, 500), wanted)
    assert patch.declined == {"listed in exact_blocks": 2}


def test_a_graphs_capture_reads_nothing_back(wan, monkeypatch):
    patch = int8.enable(wan, engine="reference")
    wanted = denoise(wan.transformer, 500)
    with monkeypatch.context() as capturing:
        for module in (int8.patch, rules):
            capturing.setattr(module, "is_capturing", lambda: True)
        for name in ("cpu", "tolist"):
            capturing.setattr(torch.Tensor, name, lambda _: pytest.fail("it would wait for the device"))
        assert torch.equal(denoise(wan.transformer, 500), wanted)
    assert patch.int8_calls == 4 and "neither checked nor counted" in patch.summary()


@pytest.mark.gpu
def test_an_enabled_model_is_captured_and_replayed(wan):
    network, graph = wan.transformer.to("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    patch = int8.enable(network, min_tokens=1)
    latent, words = (torch.randn(size, device="cuda").bfloat16() for size in ((1, 16, 1, 16, 16), (1, 24, 32)))
    step = functools.partial(torch.no_grad()(network), latent, torch.tensor([500.0], device="cuda"), words)
    step()
    with torch.cuda.graph(graph):
        replayed = step()[0]
    latent.normal_()
    graph.replay()
    assert torch.equal(replayed, step()[0]) and (patch.int8_calls, patch.declined) == (6, {})
