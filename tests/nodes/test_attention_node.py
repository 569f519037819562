"""The INT8 Attention node in real sampler runs."""

import json
import logging
from pathlib import Path

import pytest
import torch
from host import models
from host.patches import SLOT, distance, patch, routes, sample, spy, stock

BLOCKS_AND_CALLS = {"flux": (4, 4), "wan": (2, 4), "sd15": (4, 8)}
WINDOW = "outside start_percent to end_percent"


def our_log(caplog):
    return [record for record in caplog.records if record.getMessage().startswith("INT8 Attention")]


def counting_override(calls):
    def override(backend, *args, **kwargs):
        calls.append(1)
        return backend(*args, **kwargs) * 1.5

    return override


def with_override(model, override):
    clone = model.clone()
    clone.model_options["transformer_options"][SLOT] = override
    return clone


def test_the_schema_is_stable_and_explained(comfy):
    inputs = comfy.classes["Int8Attention"].INPUT_TYPES()
    assert list(inputs["required"]) == ["model", "precision", "min_tokens", "engine"]
    optional = ["start_percent", "end_percent", "exact_blocks", "max_error", "timestep_scales", "schedule"]
    assert list(inputs["optional"]) == optional
    for node in ("Int8Attention", "Int8Schedule", "Int8Calibrate", "Int8SaveProfile", "Int8LoadProfile"):
        page = (Path(__file__).parents[2] / "web" / "docs" / f"{node}.md").read_text(encoding="utf-8")
        for widget in comfy.classes[node].define_schema().inputs:
            assert widget.tooltip and f"`{widget.id}`" in page, (node, widget.id)


def test_compiled_kernels_are_kept_in_the_user_folder(comfy):
    assert comfy.module("kernel").cache_directory().is_relative_to(comfy.base / "user")


@pytest.mark.parametrize("name", BLOCKS_AND_CALLS)
@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_a_model_samples_close_to_stock_and_says_so_once(comfy, name, precision, request, caplog):
    work, calls = request.getfixturevalue(name), 2 * BLOCKS_AND_CALLS[name][1]
    with caplog.at_level(logging.INFO):
        latent, summary = sample(comfy, work, {"steps": 2, "cfg": 2.0}, precision=precision, node="8:2")
    assert 0 < distance(latent, stock(work, steps=2, cfg=2.0)) < 0.05
    assert summary["text"] == f"{calls} of {calls} calls ran in INT8 on reference ({precision}: {calls}), 0 declined."
    assert (summary["node"], summary["level"], summary["repeats"]) == ("8:2", "ok", 0)
    assert [record.levelname for record in our_log(caplog)] == ["INFO"]
    json.dumps(summary, allow_nan=False)


@pytest.mark.parametrize("name", BLOCKS_AND_CALLS)
def test_declined_calls_equal_stock_and_zero_is_a_warning(comfy, name, request, caplog):
    work = request.getfixturevalue(name)
    latent, summary = sample(comfy, work, {"steps": 2}, min_tokens=1 << 20)
    assert torch.equal(latent, stock(work, steps=2))
    assert routes(summary) == {"shorter than min_tokens": 2 * BLOCKS_AND_CALLS[name][1]}
    assert summary["level"] == "warning"
    assert [record.levelname for record in our_log(caplog)] == ["WARNING"]


def test_min_tokens_counts_keys_too(comfy, wan):
    assert routes(sample(comfy, wan, min_tokens=72)[1]) == {"fast": 8, "shorter than min_tokens": 8}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu_the_workflow_runs_and_says_why(comfy, wan):
    kernel = comfy.module("kernel")
    with pytest.raises(kernel.KernelUnavailable) as why:
        kernel.kernel_name(torch.device("cpu"))
    latent, summary = sample(comfy, wan, engine="auto")
    assert torch.equal(latent, stock(wan))
    assert summary["level"] == "warning" and summary["text"].count(str(why.value).rstrip(".")) == 1


def test_a_model_that_bypasses_the_hook_is_a_warning(comfy, wan):
    model = wan.model.clone()
    model.set_model_unet_function_wrapper(lambda apply_model, call: call["input"] * 0.5)
    summary = sample(comfy, wan, model=model)[1]
    assert summary["level"] == "warning" and "no attention call reached the node" in summary["text"]


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_patch_gets_exactly_the_declined_calls(comfy, wan, ours_first):
    calls = []
    theirs = counting_override(calls)

    def both(**widgets):
        if ours_first:
            return with_override(patch(comfy, wan.model, **widgets), theirs)
        return patch(comfy, with_override(wan.model, theirs), **widgets)

    wan.sample(both(min_tokens=72))
    assert (len(calls), comfy.last_event("summary")["int8_calls"]) == (8, 8)
    assert torch.equal(stock(wan, model=both(min_tokens=999)), stock(wan, model=with_override(wan.model, theirs)))


def test_cores_backend_node_does_not_remove_ours(comfy, wan):
    from comfy_extras import nodes_model_advanced

    if not hasattr(nodes_model_advanced, "ModelAttentionBackend"):
        pytest.skip("this ComfyUI has no backend node")
    node = nodes_model_advanced.ModelAttentionBackend()
    before = patch(comfy, node.patch(wan.model, "pytorch attention")[0], min_tokens=72)
    after = node.patch(patch(comfy, wan.model, min_tokens=72), "pytorch attention")[0]
    expected = sample(comfy, wan, min_tokens=72)[0]
    assert torch.equal(stock(wan, model=before), expected) and torch.equal(stock(wan, model=after), expected)


def test_a_second_node_replaces_the_first(comfy, wan):
    summary = sample(comfy, wan, model=patch(comfy, wan.model, min_tokens=999), precision="accurate")[1]
    assert routes(summary) == {"accurate": 16}


@pytest.mark.parametrize("failure", ["interrupt", "memory"])
def test_a_failed_run_reaches_comfyui_and_leaves_nothing_behind(comfy, wan, monkeypatch, failure):
    from comfy.model_management import InterruptProcessingException

    error = InterruptProcessingException() if failure == "interrupt" else torch.OutOfMemoryError("out of memory")
    model = patch(comfy, wan.model)
    plain, patched = stock(wan), stock(wan, model=model)

    def fail(result, number, keywords):
        if number == 5:
            raise error

    with monkeypatch.context() as faults, pytest.raises(type(error)) as caught:
        spy(comfy, faults, fail)
        wan.sample(model)
    assert caught.value is error
    assert torch.equal(stock(wan), plain) and torch.equal(stock(wan, model=model), patched)
    assert comfy.last_event("summary")["int8_calls"] == 16
    assert not wan.model.wrappers and SLOT not in model.model_options["transformer_options"]


def test_training_stays_on_stock(comfy, wan, monkeypatch, caplog):
    from comfy import model_management

    monkeypatch.setattr(model_management, "in_training", True, raising=False)
    assert torch.equal(stock(wan, model=patch(comfy, wan.model)), stock(wan))
    assert "training" in our_log(caplog)[0].getMessage()


@pytest.mark.parametrize(("start", "end", "steps_inside"), [(0.3, 1, 2), (0, 0.3, 2), (0.2, 0.6, 2), (0.9, 1, 0)])
@pytest.mark.parametrize("name", ["wan", "sd15"])
def test_the_window_follows_the_noise_level(comfy, name, start, end, steps_inside, request):
    calls = BLOCKS_AND_CALLS[name][1]
    counts = routes(sample(comfy, request.getfixturevalue(name), start_percent=start, end_percent=end)[1])
    assert (counts.get("fast", 0), counts[WINDOW]) == (steps_inside * calls, (4 - steps_inside) * calls)


def test_the_window_uses_a_shift_set_after_the_node(comfy, wan):
    from comfy_extras.nodes_model_advanced import ModelSamplingSD3

    wan.sample(ModelSamplingSD3().patch(patch(comfy, wan.model, start_percent=0.3), shift=1.0)[0])
    assert routes(comfy.last_event("summary")) == {"fast": 8, WINDOW: 8}


def test_outside_the_window_a_checkpoints_own_backends_keep_the_slot(comfy, monkeypatch):
    work, taken = models.tiny("wan"), []
    block = work.model.model.diffusion_model.blocks[0]
    block.preferred = type("ComfyAttention", (torch.nn.Module,), {"function": print})()
    block.register_forward_pre_hook(lambda _, a, kw: taken.append(SLOT in kw["transformer_options"]), with_kwargs=True)
    sample(comfy, work, start_percent=0.3)
    assert taken == [False, False, True, True]


@pytest.mark.parametrize("name", BLOCKS_AND_CALLS)
def test_minus_one_is_the_last_whole_block(comfy, name, request):
    work, (blocks, calls) = request.getfixturevalue(name), BLOCKS_AND_CALLS[name]
    last, summary = sample(comfy, work, {"steps": 1}, exact_blocks="-1")
    assert routes(summary) == {"listed in exact_blocks": calls // blocks, "fast": calls - calls // blocks}
    assert summary["repeats"] == 0
    assert torch.equal(last, sample(comfy, work, {"steps": 1}, exact_blocks=str(blocks - 1))[0])
    assert not torch.equal(last, sample(comfy, work, {"steps": 1}, exact_blocks="0")[0])
    assert torch.equal(sample(comfy, work, {"steps": 1}, exact_blocks="0--1")[0], stock(work, steps=1))


@pytest.mark.parametrize("guess", [0, 2, 9])
def test_minus_one_is_right_when_the_structure_misleads(comfy, flux, monkeypatch, guess):
    expected = sample(comfy, flux, exact_blocks="3")[0]
    monkeypatch.setattr(comfy.module("nodes.attention"), "listed_blocks", lambda network: guess)
    latent, summary = sample(comfy, flux, exact_blocks="-1")
    assert torch.equal(latent, expected) and (summary["repeats"], summary["int8_calls"]) == (1, 12)


def test_a_block_past_the_end_is_a_warning(comfy, wan):
    summary = sample(comfy, wan, exact_blocks="0, 7")[1]
    assert (summary["level"], summary["notes"]) == (
        "warning",
        ["exact_blocks names 7, but the model has blocks 0 to 1."],
    )


def test_a_range_that_is_empty_in_this_model_is_a_warning(comfy, flux):
    summary = sample(comfy, flux, exact_blocks="1--3, 3--3")[1]
    assert summary["level"] == "warning"
    assert summary["notes"] == ['exact_blocks: the range "3--3" runs backwards in a model of 4 blocks, and is empty.']


@pytest.mark.parametrize(
    ("widgets", "message"),
    [
        ({"start_percent": 0.8, "end_percent": 0.2}, "is after end_percent"),
        ({"exact_blocks": "first"}, '"first" is not a block'),
        ({"timestep_scales": True}, "Connect INT8 Schedule"),
    ],
)
def test_bad_settings_are_refused_before_sampling(comfy, wan, widgets, message):
    with pytest.raises(ValueError, match=message):
        patch(comfy, wan.model, **widgets)
