import copy
import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("diffusers")

import diffusers
import tiny_pipelines
from diffusers.models.attention_dispatch import attention_backend
from tiny_pipelines import sample
from torch._dynamo.testing import CompileCounter

from int8_attention import kernel
from int8_attention.kernel import diffusers as int8
from int8_attention.kernel.policy import engine, rules

EXAMPLE = Path(__file__).resolve().parents[2] / "docs" / "examples" / "compare_pipeline.py"


# Softmax attentions in a step. Sana's linear ones are not among them, and HunyuanVideo's text refiner is.
CALLS = {"flux": 2, "sana": 2, "wan": 2, "qwen_image": 2, "ltx": 2, "hunyuan_video": 3, "sdxl": 8}
# These go through diffusers' choice of backend.
DISPATCHING = ["flux", "wan", "qwen_image", "ltx", "hunyuan_video"]


@pytest.fixture(params=CALLS)
def name(request):
    return request.param


@pytest.fixture
def pipeline(name):
    return getattr(tiny_pipelines, name)()


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of the reference, dense or sparse."""
    seen = []

    def spy(function):
        return lambda *tensors, **options: seen.append(options) or function(*tensors, **options)

    for function in (kernel.reference_attention, kernel.reference_sparse_attention):
        monkeypatch.setattr(engine, function.__name__, spy(function))
    return seen


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def flux_pipeline():
    return tiny_pipelines.flux()


def distance(got, stock):
    return ((got.float() - stock.float()).norm() / stock.float().norm()).item()


def test_enable_changes_the_result_a_little_and_disable_restores_it(pipeline, name):
    stock = sample(pipeline)
    patch = int8.enable(pipeline, engine="reference")
    assert 0 < distance(sample(pipeline), stock) < 0.02
    assert (patch.int8_calls, patch.declined) == (4 * CALLS[name], {})
    int8.disable(pipeline)
    assert torch.equal(sample(pipeline), stock)
    assert patch.int8_calls == 4 * CALLS[name]


@pytest.mark.parametrize(
    ("scales", "by_step"),
    [
        (None, [1] * 4),
        ([0.5], [0.5] * 4),
        ([1.0, 0.5], [1.0, 1.0, 0.5, 0.5]),
        (torch.tensor([4.0, 3.0, 2.0, 1.0]), [4.0, 3.0, 2.0, 1.0]),
    ],
)
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_scales_span_the_steps_of_every_run(pipeline, calls, scales, by_step):
    int8.enable(pipeline, engine="reference", timestep_scales=scales, max_error=0)
    sample(pipeline)
    sample(pipeline)
    seen = [call["k_range"] or 1 for call in calls]
    assert seen[::2] == seen[1::2] == by_step * 2


def test_each_expert_is_covered_and_released():
    pipeline = tiny_pipelines.wan()
    patch = int8.enable(pipeline, engine="reference")
    int8.disable(pipeline.transformer)
    sample(pipeline)
    assert 0 < patch.int8_calls < 8


def test_the_step_window(flux_pipeline, calls):
    window = {"start_percent": 0.2, "end_percent": 0.7, "timestep_scales": range(2, 17), "max_error": 0}
    patch = int8.enable(flux_pipeline, engine="reference", **window)
    sample(flux_pipeline, steps=15)
    assert [call["k_range"] - 2 for call in calls[::2]] == list(range(3, 11))
    assert patch.declined == {"outside start_percent to end_percent": 14}


@pytest.mark.parametrize(("name", "in_last_block"), [("flux", 1), ("wan", 2), ("hunyuan_video", 1), ("sdxl", 2)])
def test_exact_blocks_count_in_running_order(pipeline, name, in_last_block):
    patch, order = int8.enable(pipeline, engine="reference", exact_blocks=[-1]), []
    for module in (getattr(pipeline, "transformer", None) or pipeline.unet).modules():
        if hasattr(module, "processor"):
            module.register_forward_hook(lambda *_: order.append(patch.declined.total()))
    sample(pipeline, steps=1)
    assert order == [0] * (CALLS[name] - in_last_block) + list(range(1, in_last_block + 1))


def test_the_guard_replaces_a_bad_result_and_forgets_it_with_the_run(flux_pipeline, monkeypatch):
    stock = sample(flux_pipeline)
    patch = int8.enable(flux_pipeline, engine="reference")
    good = sample(flux_pipeline)
    with monkeypatch.context() as temporary:
        temporary.setattr(engine, "reference_attention", lambda q, *_, **__: torch.full_like(q, torch.nan))
        assert torch.equal(sample(flux_pipeline), stock)
    assert patch.declined == {"over max_error": 8} and "blocks 0-1, and switched to PyTorch" in patch.summary()
    assert torch.equal(sample(flux_pipeline), good)
    assert re.fullmatch(r".* 8 of 8 calls ran in INT8 .*\nMeasured error .*gain .*", patch.summary())


@pytest.mark.parametrize("bare", [False, True])
def test_on_ddim_the_guard_only_spot_checks(monkeypatch, bare):
    pipeline, probes = tiny_pipelines.sdxl(), []
    pipeline.scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    monkeypatch.setattr(rules, "Probe", lambda *call, make=rules.Probe: probes.append(call) or make(*call))
    patch = int8.enable(pipeline.unet if bare else pipeline, engine="reference")
    sample(pipeline, steps=11)
    assert patch.int8_calls == 88 and len(probes) == 2 * 8


def test_each_layer_has_a_seed_and_each_step_a_tolerance(flux_pipeline, calls):
    seeds = []
    for seed in (0, 0, 1):
        int8.enable(flux_pipeline, engine="reference", sparsity="aggressive", seed=seed)
        sample(flux_pipeline)
        seeds.append([call["seed"] for call in calls[:2]])
        assert [(call["seed"], call["step"], call["tolerance"]) for call in calls] == [
            (seed, step, kernel.tolerance_at("aggressive", step / 4, (step + 1) / 4))
            for step in range(4)
            for seed in seeds[-1]
        ]
        calls.clear()
    assert seeds[0] == seeds[1] and len({*seeds[0], *seeds[2]}) == 4


def test_the_warm_up_the_last_steps_and_listed_blocks_are_dense(flux_pipeline, calls):
    int8.enable(flux_pipeline, engine="reference", sparsity=0.05, warm_up=0.2, dense_last_steps=1, dense_blocks=[-1])
    sample(flux_pipeline)
    routes = ["sparse" if "tolerance" in call else call["precision"] for call in calls]
    assert routes == ["accurate"] * 2 + ["sparse", "fast"] * 2 + ["fast"] * 2


@pytest.mark.parametrize(("name", "text_last"), [("flux", False), ("hunyuan_video", True)])
def test_the_kernel_is_told_at_which_end_the_text_stands(pipeline, calls, text_last):
    int8.enable(pipeline, engine="reference", sparsity="balanced")
    sample(pipeline, steps=1)
    assert calls[-1]["text_last"] is text_last


def test_calls_on_another_default_backend_are_counted_with_one_warning(flux_pipeline, monkeypatch, caplog):
    backends = diffusers.models.attention_dispatch._AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, "flex", lambda query, **_: query)
    patch = int8.enable(flux_pipeline, engine="reference")
    with attention_backend("flex"):
        sample(flux_pipeline)
    assert patch.declined == {"FluxAttnProcessor ran on another attention backend": 8}
    assert caplog.text.count("using stock attention") == 1


def test_autocast_and_a_copy_of_the_model(flux_pipeline, calls):
    patch = int8.enable(flux_pipeline, engine="reference")
    flux_pipeline.transformer = copy.deepcopy(flux_pipeline.transformer)
    with torch.autocast("cpu", torch.bfloat16):
        sample(flux_pipeline)
    assert (patch.int8_calls, patch.declined) == (8, {})


def test_short_calls_are_declined_and_equal_stock(pipeline, name):
    stock = sample(pipeline)
    patch = int8.enable(pipeline, engine="reference", min_tokens=1000)
    assert torch.equal(sample(pipeline), stock)
    assert patch.declined == {"below min_tokens": 4 * CALLS[name]}


def test_on_the_cpu_it_falls_back_with_one_warning(flux_pipeline, caplog):
    stock = sample(flux_pipeline)
    patch = int8.enable(flux_pipeline)
    assert torch.equal(sample(flux_pipeline), stock)
    assert (patch.int8_calls, patch.declined.total(), caplog.text.count("using stock attention")) == (0, 8, 1)


def test_a_second_enable_replaces_the_first(flux_pipeline):
    first = int8.enable(flux_pipeline, engine="reference")
    second = int8.enable(flux_pipeline.transformer, engine="reference", precision="accurate")
    sample(flux_pipeline)
    assert (first.int8_calls, second.int8_calls) == (0, 8)


def test_disable_keeps_hooks_that_came_before_and_after(flux_pipeline):
    stock = sample(flux_pipeline)
    first = flux_pipeline.transformer.transformer_blocks[0].attn
    second = flux_pipeline.transformer.single_transformer_blocks[0].attn
    first.forward = before = functools.partial(first.forward)
    int8.enable(flux_pipeline, engine="reference")
    second.forward = after = functools.partial(second.forward)
    int8.disable(flux_pipeline)
    assert (first.forward, second.forward) == (before, after)
    assert torch.equal(sample(flux_pipeline), stock)


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_cache_skips_calls_and_leaves_the_patch_when_it_goes(flux_pipeline, cache_first):
    stock = sample(flux_pipeline)
    every_other_step = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
    if cache_first:
        flux_pipeline.transformer.enable_cache(every_other_step)
    patch = int8.enable(flux_pipeline, engine="reference")
    if not cache_first:
        flux_pipeline.transformer.enable_cache(every_other_step)
    sample(flux_pipeline)
    assert (patch.int8_calls, patch.declined) == (4, {})
    flux_pipeline.transformer.disable_cache()
    sample(flux_pipeline)
    assert patch.int8_calls == 12
    int8.disable(flux_pipeline)
    assert torch.equal(sample(flux_pipeline), stock)


def test_training_gets_stock_attention(flux_pipeline):
    patch = int8.enable(flux_pipeline, engine="reference")
    module = flux_pipeline.transformer.single_transformer_blocks[0].attn
    module(torch.randn(1, 16, 128)).sum().backward()
    assert module.to_q.weight.grad.any() and patch.declined == {"needs gradients or dropout": 1}


def test_an_interrupt_leaves_other_attention_alone(flux_pipeline, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    patch = int8.enable(flux_pipeline, engine="reference")
    with monkeypatch.context() as temporary, pytest.raises(KeyboardInterrupt):
        temporary.setattr(engine, "reference_attention", interrupt)
        sample(flux_pipeline)
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 8, 32))
    assert patch.int8_calls == 0


@pytest.mark.parametrize("backend", ["native", "int8"])
def test_one_whole_graph_follows_the_schedule_and_the_exact_blocks(flux_pipeline, backend):
    int8.register_backend()
    flux_pipeline.transformer.set_attention_backend(backend)
    patch = int8.enable(flux_pipeline, engine="reference", timestep_scales=[1.0, 0.7], exact_blocks="0")
    eager = sample(flux_pipeline)
    flux_pipeline.transformer.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(sample(flux_pipeline), eager)
    assert (patch.int8_calls, patch.declined) == (8, {"listed in exact_blocks": 8})


def test_fullgraph_on_a_torch_that_cannot_trace_us_is_refused_with_the_version(flux_pipeline, monkeypatch):
    monkeypatch.setattr(int8.takeover, "_TRACEABLE", False)
    int8.enable(flux_pipeline, engine="reference")
    flux_pipeline.transformer.compile(backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"needs torch 2\.8"):
        sample(flux_pipeline, steps=1)


def test_a_model_that_was_compiled_first_is_patched_and_released(flux_pipeline):
    flux_pipeline.transformer = torch.compile(flux_pipeline.transformer, backend="eager", fullgraph=True)
    stock = sample(flux_pipeline, steps=1)
    patch = int8.enable(flux_pipeline, engine="reference", exact_blocks="1")
    sample(flux_pipeline, steps=1)
    int8.disable(flux_pipeline)
    assert torch.equal(sample(flux_pipeline, steps=1), stock)
    assert (patch.int8_calls, patch.declined.total()) == (1, 1)


def test_repeated_blocks_share_one_graph_and_keep_their_numbers():
    pipeline = tiny_pipelines.qwen_image()
    patch = int8.enable(pipeline, engine="reference", exact_blocks="1")
    pipeline.transformer.compile_repeated_blocks(backend=(counter := CompileCounter()), fullgraph=True)
    sample(pipeline)
    assert (counter.frame_count, patch.int8_calls, patch.declined.total()) == (1, 4, 4)


@pytest.mark.parametrize("name", DISPATCHING)
def test_set_attention_backend_selects_ours(pipeline, name):
    stock = sample(pipeline)
    patch = int8.register_backend(engine="reference")
    assert torch.equal(sample(pipeline), stock) and patch.int8_calls == 0
    denoisers = [part for label, part in pipeline.components.items() if label.startswith("transformer")]
    for denoiser in denoisers:
        denoiser.set_attention_backend("int8")
    ours = sample(pipeline)
    # HunyuanVideo's text refiner has an older processor, which only `enable` reaches.
    assert 0 < distance(ours, stock) < 0.02 and patch.int8_calls == 8
    for denoiser in denoisers:
        denoiser.reset_attention_backend()
    assert torch.equal(sample(pipeline), stock)


def test_the_backend_stays_with_its_model_where_diffusers_would_make_it_the_default(flux_pipeline, monkeypatch):
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    choose = diffusers.ModelMixin.set_attention_backend

    def as_in_0_42(model, backend):
        choose(model, backend)
        registry.set_active_backend(backend)

    monkeypatch.setattr(diffusers.ModelMixin, "set_attention_backend", as_in_0_42)
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    patch = int8.register_backend(engine="reference")
    flux_pipeline.transformer.set_attention_backend("int8")
    sample(flux_pipeline, steps=1)
    flux_pipeline.transformer.reset_attention_backend()
    sample(flux_pipeline, steps=1)
    assert patch.int8_calls == 2


def test_the_backend_alone_compiles_whole_and_leaves_training_to_torch(flux_pipeline):
    patch = int8.register_backend(engine="reference")
    flux_pipeline.transformer.set_attention_backend("int8")
    module = flux_pipeline.transformer.single_transformer_blocks[0].attn
    module(torch.randn(1, 16, 128)).sum().backward()
    assert module.to_q.weight.grad.any()
    eager = sample(flux_pipeline)
    flux_pipeline.transformer.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(sample(flux_pipeline), eager)
    assert patch.int8_calls == 16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "best"}, "precision is 'best'"),
        ({"engine": "cuda"}, "engine is 'cuda'"),
        ({"timestep_scales": [1, float("nan")]}, r"timestep_scales\[1\] is nan"),
        ({"start_percent": 50}, "start_percent is 50"),
        ({"start_percent": 0.6, "end_percent": 0.4}, "not be after end_percent"),
        ({"max_error": float("nan")}, "max_error is nan"),
        ({"exact_blocks": "7"}, "7"),
        ({"exact_blocks": "first"}, "first"),
        ({"exact_blocks": 1}, "exact_blocks is 1"),
        ({"timestep_scales": 0.5}, "timestep_scales is 0.5"),
        ({"dense_blocks": "7"}, "dense_blocks names 7"),
        ({"dense_last_steps": 0.5}, "dense_last_steps is 0.5"),
        ({"sparsity": "on"}, "sparsity is 'on'"),
        ({"sparsity": True}, "sparsity is True"),
        ({"timestep_scales": [0]}, r"timestep_scales\[0\] is 0"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_last_patch(flux_pipeline, options, cause):
    patch = int8.enable(flux_pipeline, engine="reference")
    with pytest.raises(ValueError, match=cause):
        int8.enable(flux_pipeline, **options)
    sample(flux_pipeline, steps=1)
    assert patch.int8_calls == 2


def test_wrong_objects_are_refused(flux_pipeline):
    attention = flux_pipeline.transformer.single_transformer_blocks[0].attn
    with pytest.raises(ValueError, match="FluxAttention takes no timestep"):
        int8.enable(attention, end_percent=0.5)
    with pytest.raises(ValueError, match="Linear has no diffusers attention"):
        int8.enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="str is neither"):
        int8.enable("flux")
    flux_pipeline.transformer.transformer_blocks[0].attn.set_attention_backend("flex")
    with pytest.raises(ValueError, match="another attention backend"):
        int8.enable(flux_pipeline)


def test_the_example_compares_a_saved_pipeline(flux_pipeline, tmp_path, monkeypatch, capsys):
    flux_pipeline.save_pretrained(tmp_path / "model")
    options = ["--size", "32", "--steps", "3", "--engine", "reference", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "model"), *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "stock: median step" in printed and "calls in INT8: 6, declined: 0" in printed
    assert 30 < float(re.search(r"PSNR (\S+) dB", printed)[1]) < 100
    assert (tmp_path / "stock.png").read_bytes() != (tmp_path / "int8.png").read_bytes()


@pytest.mark.gpu
def test_the_kernel_runs_a_pipeline(pipeline, name):
    pipeline.to("cuda", torch.bfloat16)
    stock = sample(pipeline)
    patch = int8.enable(pipeline, min_tokens=1, timestep_scales=[1.0, 1.1])
    assert distance(sample(pipeline), stock) < 0.03
    assert (patch.int8_calls, patch.declined) == (4 * CALLS[name], {})


@pytest.mark.gpu
def test_the_backend_runs_the_kernel_in_one_graph(flux_pipeline):
    flux_pipeline.to("cuda", torch.bfloat16)
    int8.register_backend()
    flux_pipeline.transformer.set_attention_backend("int8")
    patch = int8.enable(flux_pipeline, min_tokens=1, exact_blocks="0")
    eager = sample(flux_pipeline)
    flux_pipeline.transformer.compile(backend="aot_eager", fullgraph=True)
    assert distance(sample(flux_pipeline), eager) < 0.02
    assert (patch.int8_calls, patch.declined.total()) == (8, 8)
