import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("diffusers")

import tiny_pipelines
from tiny_pipelines import sample

from int8_attention.kernel import diffusers as int8

EXAMPLE = Path(__file__).resolve().parents[2] / "docs" / "examples" / "compare_pipeline.py"


@pytest.fixture(params=["flux", "sana"])
def pipeline(request):
    return getattr(tiny_pipelines, request.param)()


@pytest.fixture
def flux_pipeline():
    return tiny_pipelines.flux()


def distance(got, stock):
    return ((got.float() - stock.float()).norm() / stock.float().norm()).item()


def test_enable_changes_the_result_a_little_and_disable_restores_it(pipeline):
    stock = sample(pipeline)
    patch = int8.enable(pipeline, engine="reference")
    assert 0 < distance(sample(pipeline), stock) < 0.02
    # Two softmax attentions a step: Flux's two blocks, or Sana's two cross-attentions and none of its linear ones.
    assert (patch.int8_calls, patch.declined) == (8, {})
    int8.disable(pipeline)
    assert torch.equal(sample(pipeline), stock)
    assert patch.int8_calls == 8


@pytest.mark.parametrize(
    ("scales", "by_step"),
    [
        (None, [None] * 4),
        ([0.5], [0.5] * 4),
        ([1.0, 0.5], [1.0, 1.0, 0.5, 0.5]),
        (torch.tensor([4.0, 3.0, 2.0, 1.0]), [4.0, 3.0, 2.0, 1.0]),
    ],
)
def test_scales_span_the_steps_of_every_run(pipeline, monkeypatch, scales, by_step):
    seen, reference = [], int8.reference_attention

    def spy(*tensors, **options):
        seen.append(options["k_range"])
        return reference(*tensors, **options)

    monkeypatch.setattr(int8, "reference_attention", spy)
    int8.enable(pipeline, engine="reference", timestep_scales=scales)
    sample(pipeline)
    sample(pipeline)
    assert seen[::2] == seen[1::2] == by_step * 2


def test_short_calls_are_declined_and_equal_stock(pipeline):
    stock = sample(pipeline)
    patch = int8.enable(pipeline, engine="reference", min_tokens=1000)
    assert torch.equal(sample(pipeline), stock)
    assert patch.declined == {"below min_tokens": 8}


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
        temporary.setattr(int8, "reference_attention", interrupt)
        sample(flux_pipeline)
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 8, 32))
    assert patch.int8_calls == 0


def test_a_compiled_transformer_follows_the_schedule(flux_pipeline):
    patch = int8.enable(flux_pipeline, engine="reference", timestep_scales=[1.0, 0.3])
    eager = sample(flux_pipeline)
    flux_pipeline.transformer.compile(backend="eager")
    torch.testing.assert_close(sample(flux_pipeline), eager)
    assert patch.int8_calls == 16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "best"}, "precision is 'best'"),
        ({"engine": "cuda"}, "engine is 'cuda'"),
        ({"timestep_scales": [1, float("nan")]}, r"timestep_scales\[1\] is nan"),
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
    with pytest.raises(ValueError, match="need a pipeline"):
        int8.enable(flux_pipeline.transformer, timestep_scales=[1.0])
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
def test_the_kernel_runs_a_pipeline(pipeline):
    pipeline.to("cuda", torch.bfloat16)
    stock = sample(pipeline)
    patch = int8.enable(pipeline, min_tokens=1, timestep_scales=[1.0, 1.1])
    assert distance(sample(pipeline), stock) < 0.03
    assert (patch.int8_calls, patch.declined) == (8, {})
