"""The timer and the report on ComfyUI's own samplers."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from host import models

SLOT = "optimized_attention_override"
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="replaces the host's clock, which a GPU run ignores")


def timed_run(comfy, work, model=None, attention="share", **sampling):
    """The latent and the report's JSON for it."""
    timed, timing = comfy.run("Int8StepTimer", model=model or work.model, attention=attention)
    latent = work.sample(timed, **sampling)
    return latent, report(comfy, latent, timing)["runs"][-1]


def report(comfy, latent, timing, **baseline):
    return json.loads(comfy.run("Int8TimingReport", latent=latent, timing=timing, **baseline)[2])


def with_override(model, override):
    patched = model.clone()
    patched.model_options["transformer_options"][SLOT] = override
    return patched


@pytest.fixture
def clock(comfy, monkeypatch):
    """Stops the timer's clock. `costly(model, ms)` makes each forward call move it, and so does `advance`."""
    now = SimpleNamespace(ms=0)
    monkeypatch.setattr(comfy.module("nodes.timing.clock"), "time", SimpleNamespace(perf_counter=lambda: now.ms / 1000))

    def advance(ms):
        now.ms += ms

    def costly(model, ms, kind="apply_model"):
        patched = model.clone()
        patched.add_wrapper(kind, lambda executor, *args, **kwargs: advance(ms) or executor(*args, **kwargs))
        return patched

    return SimpleNamespace(advance=advance, costly=costly)


@cpu_only
@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("euler", [10, 10, 10, 10]),
        ("uni_pc", [10, 10, 10, 10]),
        ("heun", [20, 20, 20, 10]),  # second-order samplers take a plain step to sigma 0
        ("dpm_2", [20, 20, 20, 10]),
        ("dpmpp_sde", [20, 20, 20, 10]),
        ("heunpp2", [30, 30, 20, 10]),
    ],
)
def test_each_evaluation_counts_towards_its_own_step(comfy, flux, clock, sampler, expected):
    _, run = timed_run(comfy, flux, clock.costly(flux.model, 10), sampler=sampler)
    assert run["step_ms"] == pytest.approx(expected)
    assert run["evaluations"] == sum(expected) / 10


@cpu_only
def test_split_cfg_is_one_step(comfy, flux, clock):
    uneven = models.Workload(flux.model, flux.positive, models.conditioning(7, 4096, seed=2), flux.latent)
    _, run = timed_run(comfy, uneven, clock.costly(flux.model, 10), cfg=3.0)
    assert run["step_ms"] == pytest.approx([20] * 4)


@cpu_only
def test_loading_and_previews_are_left_out(comfy, flux, clock, monkeypatch):
    previews = []

    def preview(step, *_):
        previews.append(step)
        clock.advance(300)

    monkeypatch.setattr("latent_preview.prepare_callback", lambda *_: preview)
    model = clock.costly(clock.costly(flux.model, 10), 5000, "prepare_sampling")
    assert timed_run(comfy, flux, model)[1]["step_ms"] == pytest.approx([10] * 4)
    assert previews == [0, 1, 2, 3]


@cpu_only
@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_attention_share(comfy, flux, clock, sampler):
    slow = with_override(flux.model, lambda func, *args, **kwargs: clock.advance(1.5) or func(*args, **kwargs))
    _, run = timed_run(comfy, flux, clock.costly(slow, 4), sampler=sampler)
    assert run["attention"]["share"] == pytest.approx(0.6)  # four calls of 1.5 ms in 10 ms


@cpu_only
def test_speedup_over_a_baseline(comfy, flux, clock):
    timed, timing = comfy.run("Int8StepTimer", model=flux.model)
    slow, fast = flux.sample(clock.costly(timed, 30), seed=1), flux.sample(clock.costly(timed, 20), seed=2, steps=3)
    _, text, document = comfy.run("Int8TimingReport", latent=fast, timing=timing, baseline_latent=slow)
    document = json.loads(document)
    assert (document["version"], document["speedup"]) == (1, pytest.approx(1.5))
    assert [(run["role"], run["seed"]) for run in document["runs"]] == [("baseline", 1), ("measured", 2)]
    assert text.startswith("1.50x as fast: 20.0 ms a step, against 30.0 ms. No fair test")
    assert "no call ran in INT8, and the runs differ in " in text


@pytest.mark.parametrize(
    ("cache", "attention", "counted"),
    [(None, "share", None), ("EasyCacheNode", "share", "attention calls"), ("LazyCacheNode", "off", "model calls")],
)
def test_a_step_cache_on_one_side_is_found_by_its_calls(comfy, wan, cache, attention, counted):
    from comfy_extras import nodes_easycache

    model = comfy.run("Int8Attention", model=wan.model, engine="reference", min_tokens=32, max_error=0.0)[0]
    if cache:
        model = getattr(nodes_easycache, cache).execute(model, 3.0, 0.0, 1.0, False).args[0]
    (stock, stock_timing), (timed, timing) = (
        comfy.run("Int8StepTimer", node=node, model=each, attention=attention)
        for node, each in (("a", wan.model), ("b", model))
    )
    baseline = {"baseline_latent": wan.sample(stock, steps=6), "baseline_timing": stock_timing}
    document = report(comfy, wan.sample(timed, steps=6), timing, **baseline)
    engine, *others = document["caveats"]
    assert "reference engine" in engine and [counted in clause for clause in others] == [True] * bool(cache)
    assert document["runs"][1]["int8_settings"] == {"precision": "fast", "sparsity": "off"}


@pytest.mark.parametrize(
    "engine", [pytest.param("reference", marks=cpu_only), pytest.param("auto", marks=pytest.mark.gpu)]
)
def test_faster_attention_is_credited_and_the_picture_is_judged(comfy, flux, clock, engine):
    def slow(func, *args, **kwargs):
        clock.advance(5) if engine == "reference" else torch.cuda._sleep(100_000_000)
        return func(*args, **kwargs)

    int8 = comfy.run("Int8Attention", model=flux.model, engine=engine, min_tokens=1, max_error=0.0)[0]
    (stock, stock_timing), (timed, timing) = (
        comfy.run("Int8StepTimer", node=node, model=clock.costly(model, 20))
        for node, model in (("slow", with_override(flux.model, slow)), ("int8", int8))
    )
    baseline, latent = flux.sample(stock), flux.sample(timed)
    run = next(iter(comfy.module("nodes.timing.hooks").RUNS._recall(timing, None))).result
    run["routing"]["kernels"] = ["a card's"]  # the reference engine is never credited
    pictures = (each["samples"][:, :3].movedim(1, -1).sigmoid() for each in (baseline, latent))
    seen = comfy.run("Int8Compare", **dict(zip(("reference", "candidate"), pictures, strict=True)))[-1]
    verdict = report(comfy, latent, timing, baseline_latent=baseline, baseline_timing=stock_timing, difference=seen)[
        "verdict"
    ]
    assert verdict["credited"] and "x as fast" in verdict["speed"] and verdict["picture"] == seen.sentence
    assert "keep these settings" in verdict["advice"].lower()


def test_with_denoise_0_the_samplers_last_run_is_not_shown(comfy, flux):
    timed, timing = comfy.run("Int8StepTimer", node="idle", model=flux.model)
    flux.sample(timed, steps=1)
    document = report(comfy, flux.sample(timed, denoise=0.0), timing)
    assert document["runs"] == [] and "With denoise 0, nothing is sampled" in document["notes"][0]


@pytest.mark.parametrize("name", models.CONFIGS)
def test_the_result_is_bit_identical(comfy, name, request):
    work = request.getfixturevalue(name)
    settings = {"steps": 3, "cfg": 2.0, "sampler": "euler_ancestral"}
    latent, run = timed_run(comfy, work, **settings)
    assert torch.equal(latent["samples"], work.sample(**settings)["samples"])
    assert len(run["step_ms"]) == 3 and 0 < run["attention"]["share"] <= 1
    assert SLOT not in work.model.model_options["transformer_options"] and not work.model.wrappers


def test_a_sampler_without_a_callback(comfy, flux, monkeypatch):
    monkeypatch.setattr("latent_preview.prepare_callback", lambda *_: None)
    assert len(timed_run(comfy, flux)[1]["step_ms"]) == 4


@pytest.mark.parametrize("timer_first", [False, True])
def test_int8_and_declined_calls_in_either_order(comfy, wan, timer_first):
    def int8(model):
        return comfy.run("Int8Attention", model=model, engine="reference", min_tokens=32, max_error=0.0)[0]

    timed, timing = comfy.run("Int8StepTimer", model=wan.model if timer_first else int8(wan.model))
    latent = wan.sample(int8(timed) if timer_first else timed)
    assert torch.equal(latent["samples"], wan.sample(int8(wan.model))["samples"])
    _, text, document = comfy.run("Int8TimingReport", latent=latent, timing=timing)
    run = json.loads(document)["runs"][-1]
    assert (run["routing"]["int8_calls"], run["routing"]["declined_calls"], run["attention"]["calls"]) == (8, 8, 12)
    assert "1x2x72x72x128" in text and f"Declined: {run['routing']['declined'][0]['reason']}" in text


def test_off_leaves_the_attention_slot_alone(comfy, flux):
    seen = []

    def spy(executor, *args, **kwargs):
        seen.append(SLOT in args[5])
        return executor(*args, **kwargs)

    model = flux.model.clone()
    model.add_wrapper("apply_model", spy)
    assert timed_run(comfy, flux, model, attention="off")[1]["attention"] is None
    assert seen == [False] * 4


def test_two_timers_in_one_chain_both_record(comfy, flux):
    first, first_timing = comfy.run("Int8StepTimer", node="1", model=flux.model)
    second, second_timing = comfy.run("Int8StepTimer", node="2", model=first)
    latent = flux.sample(second)
    assert [len(report(comfy, latent, each)["runs"][-1]["step_ms"]) for each in (first_timing, second_timing)] == [4, 4]


def test_a_latent_from_an_untimed_sampler_passes_through_with_advice(comfy, flux):
    timed, timing = comfy.run("Int8StepTimer", node="untimed", model=flux.model)
    flux.sample(timed, seed=1)
    latent = flux.sample(seed=2)
    passed, text, document = comfy.run("Int8TimingReport", latent=latent, timing=timing)
    assert passed is latent and json.loads(document)["runs"] == []
    assert "No timed run made the latent" in text


def test_a_run_outlives_its_timers_cache_entry(comfy, flux):
    latent, run = timed_run(comfy, flux, seed=11)
    _, new_timing = comfy.run("Int8StepTimer", model=flux.model)
    assert report(comfy, latent, new_timing)["runs"][-1]["step_ms"] == run["step_ms"]


def test_the_checksum_survives_unpacking_and_half_precision(comfy):
    from comfy.nested_tensor import NestedTensor
    from comfy.utils import pack_latents

    checksum = comfy.module("nodes.provenance").checksum
    parts = [torch.randn(2, 4, 3, 5, 5), torch.randn(2, 8, 7)]
    assert checksum(pack_latents(parts)[0]) == checksum(NestedTensor(parts).to(torch.float16))
    assert checksum(parts[0]) != checksum(parts[0].flip(0))


def test_the_live_chart_grows_and_an_interrupt_ends_it(comfy, flux, monkeypatch):
    from comfy.model_management import InterruptProcessingException

    def preview(step, *_):
        if step == 2:
            raise InterruptProcessingException

    recorder = comfy.module("nodes.timing.recorder")
    monkeypatch.setattr(recorder, "UPDATE_SECONDS", 0)
    monkeypatch.setattr(recorder, "WAIT_SECONDS", 0)
    monkeypatch.setattr("latent_preview.prepare_callback", lambda *_: preview)
    comfy.events.clear()
    with pytest.raises(InterruptProcessingException):
        flux.sample(comfy.run("Int8StepTimer", node="8:2", model=flux.model)[0])
    assert {(name, event["node"]) for name, event in comfy.events} == {("int8_attention.steps", "8:2")}
    progress = [(event["status"], len(event["step_ms"])) for _, event in comfy.events]
    assert progress == [("running", 0), ("running", 1), ("running", 2), ("stopped", 2)]


@pytest.mark.parametrize("holder", ["override", "backend", "nobody"])
def test_containers_reach_whoever_takes_them(comfy, monkeypatch, holder):
    from comfy.ldm.modules import attention

    def plain(*args, **kwargs):
        return [type(value) for value in args[:3]]

    def boxed(*args, **kwargs):
        return [box.take() for box in args[:3]] and "containers"

    backend, previous = attention.wrap_attn(plain), None
    if holder == "backend":
        backend.container_function = boxed
    elif holder == "override":
        previous = SimpleNamespace(container_function=boxed)
    monkeypatch.setattr(attention, "optimized_attention", backend)
    hooks = comfy.module("nodes.timing.hooks")
    sampler = hooks.AttentionSampler(hooks.clock_for(torch.device("cpu")), False)

    boxes = [attention.AttentionTensorContainer(torch.ones(1, 2, 4)) for _ in range(3)]
    result = backend(*boxes, 1, transformer_options={SLOT: hooks.timed_override(sampler, previous)})
    assert result == ([torch.Tensor] * 3 if holder == "nobody" else "containers")
    assert len(sampler.cut()) == 1


@pytest.mark.parametrize("int8", [False, True], ids=["stock", "int8"])
def test_a_compiled_model_gets_no_new_graphs(comfy, int8):
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    work = models.tiny("flux", depth=1, depth_single_blocks=0)
    plain = comfy.run("Int8Attention", model=work.model, engine="reference")[0] if int8 else work.model

    def compiled(graphs):
        torch.compiler.reset()
        model = plain.clone()
        options = {"guard_filter_fn": skip_torch_compile_dict}
        set_torch_compile_wrapper(model, lambda graph, *_, **__: graphs.append(graph) or graph.forward, options)
        return model

    untimed_graphs, timed_graphs = [], []
    expected = work.sample(compiled(untimed_graphs))
    model = compiled(timed_graphs)
    for _ in range(2):
        latent, run = timed_run(comfy, work, model)
        assert torch.equal(latent["samples"], expected["samples"])
        assert len(run["step_ms"]) == 4 and (run["attention"] is not None) == int8
    assert torch.equal(work.sample(model)["samples"], expected["samples"])  # with the timer taken out again
    assert len(timed_graphs) == len(untimed_graphs) > 0


@pytest.mark.gpu
def test_cuda_events_time_the_device_and_not_the_host(comfy, flux):
    def busy(func, *args, **kwargs):
        torch.cuda._sleep(20_000_000)  # about 10 ms on the device, and none on the host
        return func(*args, **kwargs)

    model = with_override(flux.model, busy)
    flux.sample(model, steps=1)
    started = time.perf_counter()
    _, run = timed_run(comfy, flux, model)
    assert 4 * 4 * 5 < sum(run["step_ms"]) < (time.perf_counter() - started) * 1000
    assert run["attention"]["ms_per_step"] > 4 * 5
    assert run["peak_vram_bytes"] > 0 and run["device"] == torch.cuda.get_device_name()


@pytest.mark.gpu
def test_stages_split_the_cuda_kernels_time(comfy, flux):
    model = comfy.run("Int8Attention", model=flux.model, min_tokens=1, max_error=0.0)[0]
    latent, run = timed_run(comfy, flux, model, attention="stages")
    assert torch.equal(latent["samples"], flux.sample(model)["samples"])
    parts = run["attention"]["quantization_ms_per_step"], run["attention"]["kernel_ms_per_step"]
    assert run["routing"]["int8_calls"] == 16
    assert min(parts) > 0 and sum(parts) <= run["attention"]["ms_per_step"] * 1.01
