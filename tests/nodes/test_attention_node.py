"""The INT8 Attention node in real sampler runs."""

import json
import logging
from pathlib import Path

import pytest
import torch
from host.patches import SLOT, distance, patch, routes, sample, spy, stock

BLOCKS_AND_CALLS = {"flux": (4, 4), "wan": (2, 4), "sd15": (4, 8)}
WINDOW = "outside start_percent to end_percent"


def our_log(caplog):
    return [record for record in caplog.records if record.getMessage().startswith("INT8 Attention")]


def test_the_schema_is_stable_and_explained(comfy):
    inputs = comfy.classes["Int8Attention"].INPUT_TYPES()
    assert list(inputs["required"]) == ["model", "precision", "min_tokens", "engine"]
    optional = ["start_percent", "end_percent", "exact_blocks", "max_error", "timestep_scales", "schedule"]
    optional += ["include_exact_calls", "sparsity", "sparse_warm_up", "sparse_tolerance", "profile_scales"]
    optional += ["dense_last_steps", "dense_blocks"]
    assert list(inputs["optional"]) == optional
    for node in ("Int8Attention", "Int8Schedule", "Int8Calibrate", "Int8SaveProfile", "Int8LoadProfile"):
        assert all(widget.tooltip for widget in comfy.classes[node].define_schema().inputs), node
    page = (Path(__file__).parents[2] / "web" / "docs" / "Int8Attention.md").read_text(encoding="utf-8")
    assert [name for name in (*inputs["required"], *optional) if f"**{name}**" not in page] == []


def test_compiled_kernels_are_kept_in_the_user_folder(comfy):
    assert comfy.module("kernel").cache_directory().is_relative_to(comfy.base / "user")


@pytest.mark.parametrize("name", BLOCKS_AND_CALLS)
@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_a_model_samples_close_to_stock_and_says_so_once(comfy, name, precision, request, caplog):
    work, calls = request.getfixturevalue(name), 2 * BLOCKS_AND_CALLS[name][1]
    with caplog.at_level(logging.INFO):
        latent, summary = sample(comfy, work, {"steps": 2, "cfg": 2.0}, precision=precision, node="8:2")
    assert 0 < distance(latent, stock(work, steps=2, cfg=2.0)) < 0.05
    assert summary["text"] == (
        f"INT8 did 100% of attention's work. {calls} of {calls} calls ran in INT8 on reference ({precision}: {calls}), "
        "0 declined."
    )
    assert (summary["node"], summary["level"], summary["notes"]) == ("8:2", "ok", [])
    assert 0 < summary["gain"] < summary["error"] < summary["worst_error"] < 0.1
    assert f"gain {summary['gain']:.2%}" in our_log(caplog)[0].getMessage()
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
    summary = sample(comfy, wan, min_tokens=72)[1]
    assert routes(summary) == {"fast": 8, "shorter than min_tokens": 8}
    assert summary["int8_share"] == pytest.approx(72 / (72 + 16))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu_the_workflow_runs_and_says_why(comfy, wan):
    kernel = comfy.module("kernel")
    with pytest.raises(kernel.KernelUnavailable) as why:
        kernel.kernel_name(torch.device("cpu"))
    latent, summary = sample(comfy, wan, engine="auto")
    assert torch.equal(latent, stock(wan))
    assert summary["level"] == "warning" and summary["text"].count(str(why.value).rstrip(".")) == 1
    assert summary["unavailable"] and summary["notes"] == ["INT8 cannot run here, so the picture is the stock one."]


def test_a_pass_in_which_no_block_ran_is_no_warning(comfy, wan, caplog):
    model = wan.model.clone()
    model.set_model_unet_function_wrapper(lambda apply_model, call: call["input"] * 0.5)
    summary = sample(comfy, wan, model=model, sparsity="balanced")[1]
    assert (summary["level"], summary["notes"], our_log(caplog)) == ("idle", [], [])
    assert "No block of the model ran" in summary["text"]
    assert "the sampler had no steps" in sample(comfy, wan, {"last_step": 0})[1]["text"]


@pytest.mark.parametrize("failure", ["interrupt", "other"])
def test_a_failed_run_reaches_comfyui_and_leaves_nothing_behind(comfy, wan, monkeypatch, failure):
    from comfy.model_management import InterruptProcessingException

    error = InterruptProcessingException() if failure == "interrupt" else RuntimeError("illegal address")
    model = patch(comfy, wan.model)

    # Not always none: ComfyUI undoes another test's object patch by assigning the old method.
    def own_forwards():
        return [vars(module).get("forward") for module in wan.model.model.modules()]

    plain, before, patched = stock(wan), own_forwards(), stock(wan, model=model)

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
    assert own_forwards() == before


def test_training_stays_on_stock(comfy, wan, monkeypatch, caplog):
    from comfy import model_management

    monkeypatch.setattr(model_management, "in_training", True, raising=False)
    assert torch.equal(stock(wan, model=patch(comfy, wan.model)), stock(wan))
    assert "training" in our_log(caplog)[0].getMessage()


@pytest.mark.parametrize(
    ("start", "end", "inside"), [(0.3, 1, [3, 4]), (0, 0.3, [1, 2]), (0.2, 0.6, [2, 3]), (0.9, 1, []), (0, 0, [])]
)
@pytest.mark.parametrize("name", ["wan", "sd15"])
def test_the_window_follows_the_noise_level(comfy, name, start, end, inside, request):
    calls = BLOCKS_AND_CALLS[name][1]
    summary = sample(comfy, request.getfixturevalue(name), start_percent=start, end_percent=end)[1]
    counts, took = routes(summary), " to ".join(f"step {step}" for step in inside)
    assert (counts.get("fast", 0), counts[WINDOW]) == (len(inside) * calls, (4 - len(inside)) * calls)
    assert summary["samplers"][0]["window"] == inside
    took = f"{took} of 4" if took else "none of a sampler's 4 steps"
    assert summary["notes"] == [f"start_percent and end_percent allow INT8 in {took}."]


def test_the_window_uses_a_shift_set_after_the_node(comfy, wan):
    from comfy_extras.nodes_model_advanced import ModelSamplingSD3

    wan.sample(ModelSamplingSD3().patch(patch(comfy, wan.model, start_percent=0.3), shift=1.0)[0])
    assert routes(comfy.last_event("summary")) == {"fast": 8, WINDOW: 8}


@pytest.mark.parametrize("name", BLOCKS_AND_CALLS)
def test_minus_one_is_the_last_whole_block(comfy, name, request):
    work, (blocks, calls) = request.getfixturevalue(name), BLOCKS_AND_CALLS[name]
    last, summary = sample(comfy, work, {"steps": 1}, exact_blocks="-1")
    assert routes(summary) == {"listed in exact_blocks": calls // blocks, "fast": calls - calls // blocks}
    assert torch.equal(last, sample(comfy, work, {"steps": 1}, exact_blocks=str(blocks - 1))[0])
    assert not torch.equal(last, sample(comfy, work, {"steps": 1}, exact_blocks="0")[0])
    assert torch.equal(sample(comfy, work, {"steps": 1}, exact_blocks="0--1")[0], stock(work, steps=1))


@pytest.mark.parametrize(
    ("widgets", "message"),
    [
        ({"start_percent": 0.8, "end_percent": 0.2}, "is after end_percent"),
        ({"exact_blocks": "first"}, '"first" is not a block'),
        ({"dense_blocks": "last"}, 'dense_blocks: "last" is not a block'),
    ],
)
def test_bad_settings_are_refused_before_sampling(comfy, wan, widgets, message):
    with pytest.raises(ValueError, match=message):
        patch(comfy, wan.model, **widgets)


@pytest.mark.parametrize(
    ("widgets", "message"),
    [
        ({"timestep_scales": True}, "Connect INT8 Schedule"),
        ({"sparse_tolerance": 0.05}, "sparsity is off"),
        ({"dense_last_steps": 1}, "dense_last_steps was not used"),
        ({"dense_blocks": "0"}, "dense_blocks was not used"),
    ],
)
def test_a_setting_without_effect_is_a_warning(comfy, wan, widgets, message):
    latent, summary = sample(comfy, wan, **widgets)
    assert summary["level"] == "warning" and message in summary["notes"][0]
    assert torch.equal(latent, sample(comfy, wan)[0])


def test_listed_blocks_are_named_and_checked_before_the_first_step(comfy, flux, caplog):
    seen = []
    with flux.model.model.diffusion_model.register_forward_pre_hook(
        lambda *_: seen.append((comfy.last_event("summary"), len(our_log(caplog))))
    ):
        summary = sample(comfy, flux, exact_blocks="0-1, -1, 7")[1]
    early, logged = seen[0]
    assert (early["status"], early["level"], logged, summary["status"]) == ("starting", "warning", 1, "done")
    assert early["notes"] == summary["notes"]
    assert summary["notes"] == [
        "exact_blocks names 7, but the model has blocks 0 to 3.",
        "Exact blocks: 0 (double_blocks.0) to 1 (double_blocks.1), 3 (single_blocks.1).",
    ]


def test_the_summary_covers_every_sampler_run_of_the_prompt_and_no_other(comfy, wan):
    from comfy_execution.utils import CurrentNodeContext

    model = patch(comfy, wan.model, start_percent=0.3)

    def after(prompt, sampler, **sampling):
        with CurrentNodeContext(prompt, sampler):
            wan.sample(model, **sampling)
        return comfy.last_event("summary")

    after("a", "high", last_step=2)
    after("a", "low", start_step=2)
    summary = after("a", "low", start_step=2)
    assert (summary["prompt_id"], routes(summary)) == ("a", {"fast": 16, WINDOW: 8})
    assert [(s["node"], s["runs"], s["int8_share"], s["window"]) for s in summary["samplers"]] == [
        ("high", 1, 0, []),
        ("low", 2, 1, [1, 2]),
    ]
    assert routes(after("b", "low", start_step=2)) == {"fast": 8}


def test_a_later_node_replaces_the_earlier_ones_and_they_say_so(comfy, wan):
    from comfy_execution.utils import CurrentNodeContext

    first = patch(comfy, wan.model, node="first")
    last = patch(comfy, patch(comfy, first, node="middle", min_tokens=999), node="last", precision="accurate")
    comfy.events.clear()
    with CurrentNodeContext("prompt", "sampler"):
        wan.sample(last)
        shown = {event["node"]: event for _, event in comfy.events}
        assert routes(shown["last"]) == {"accurate": 16} and shown["last"]["replaced_by"] is None
        for node in ("first", "middle"):
            assert (shown[node]["status"], shown[node]["replaced_by"]) == ("replaced", "last")
            assert "replaces this one" in shown[node]["text"]
        wan.sample(first)  # it feeds a sampler of its own too
    assert routes(comfy.last_event("summary")) == {"fast": 16} and comfy.last_event("summary")["replaced_by"] == "last"
