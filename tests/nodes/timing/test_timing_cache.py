"""The report names the right run whatever a real ComfyUI server has cached."""

import itertools
import json

import pytest
from host.server import wait_for

PROMPTS = itertools.count()


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def sampler(seed=0, steps=3, model=("timer", 0), latent=("empty", 0)):
    settings = {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    text = {"positive": ("text", 0), "negative": ("text", 0)}
    return node("KSampler", model=model, latent_image=latent, seed=seed, steps=steps, **text, **settings)


def report(latent="sampler", **baseline):
    return node("Int8TimingReport", latent=(latent, 0), timing=("timer", 1), **baseline)


@pytest.fixture
def graph():
    """A prompt that no other test has sampled."""
    return {
        "loader": node("UNETLoader", unet_name="tiny_flux.safetensors", weight_dtype="default"),
        "text": node("RandomConditioning", tokens=8, width=4096, seed=next(PROMPTS)),
        "empty": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
        "timer": node("Int8StepTimer", model=("loader", 0)),
        "sampler": sampler(),
        "report": report(),
    }


def measure(server, graph, name="report"):
    """The run that a report shows, with "fresh" saying whether this very prompt sampled it."""
    prompt_id, outputs = server.run(graph)
    run = json.loads(outputs[name]["int8_report"][0]["json"])["runs"][-1]
    return run | {"fresh": run["prompt_id"] == prompt_id}


def test_a_requeue_replays_and_a_new_seed_measures(server, graph):
    first = measure(server, graph)
    assert first["fresh"] and not first["replayed"] and len(first["step_ms"]) == 3
    again = measure(server, graph)
    assert not again["fresh"] and again["step_ms"] == first["step_ms"]
    other = measure(server, graph | {"sampler": sampler(seed=5, steps=2)})
    assert other["fresh"] and (other["seed"], len(other["step_ms"])) == (5, 2)


def test_measure_every_run_defeats_the_cache(server, graph):
    graph["timer"]["inputs"]["measure_every_run"] = True
    first, second = measure(server, graph), measure(server, graph)
    assert first["fresh"] and second["fresh"] and first["step_ms"] != second["step_ms"]


def test_a_report_on_a_cached_latent_says_replayed(server, graph):
    first = measure(server, graph)
    _, outputs = server.run(graph | {"report": report(baseline_latent=("sampler", 0))})
    panel = outputs["report"]["int8_report"][0]
    assert panel["replayed"] and "replayed from ComfyUI's cache" in panel["markdown"]
    assert panel["series"][-1]["step_ms"] == first["step_ms"]


def test_two_samplers_of_which_one_reruns(server, graph):
    graph |= {"second": sampler(seed=1, steps=2, latent=("report", 0)), "second_report": report("second")}
    assert (measure(server, graph, "second_report")["sampler_node"], measure(server, graph)["seed"]) == ("second", 0)
    graph["second"] = sampler(seed=2, steps=4, latent=("report", 0))
    graph["both"] = report("second", baseline_latent=("sampler", 0))
    runs = json.loads(server.run(graph)[1]["both"]["int8_report"][0]["json"])["runs"]
    assert [(run["seed"], len(run["step_ms"]), run["replayed"]) for run in runs] == [(0, 3, True), (2, 4, False)]


def test_equal_latents_are_told_apart_by_their_sampler(server, graph):
    graph["declining"] = node("Int8Attention", model=("timer", 0), precision="fast", min_tokens=9999, engine="auto")
    graph["second"] = sampler(model=("declining", 0))
    graph["report"] = report("second", baseline_latent=("sampler", 0))
    baseline, run = json.loads(server.run(graph)[1]["report"]["int8_report"][0]["json"])["runs"]
    assert (baseline["sampler_node"], baseline["routing"]) == ("sampler", None)
    assert (run["sampler_node"], run["routing"]["declined_calls"]) == ("second", 12)


def test_a_latent_changed_after_sampling_is_traced_to_its_sampler(server, graph):
    graph |= {"scaled": node("LatentMultiply", samples=("sampler", 0), multiplier=0.5), "report": report("scaled")}
    run = measure(server, graph)
    assert run["fresh"] and (run["matched_by"], run["sampler_node"]) == ("sampler", "sampler")


def test_a_sampler_wired_around_its_timer_has_no_run_although_the_latent_is_the_same(server, graph):
    graph |= {"second": sampler(latent=("sampler", 0)), "report": report("second")}
    assert measure(server, graph)["sampler_node"] == "second"
    graph["second"] = sampler(model=("loader", 0), latent=("sampler", 0))
    assert measure(server, graph)["sampler_node"] == "sampler"
    graph["sampler"] = sampler(model=("loader", 0))
    for last in (report("second"), node("Int8TimingReport", latent=("second", 0))):  # then with the timer bypassed
        (panel,) = server.run(graph | {"report": last})[1]["report"]["int8_report"]
        assert panel["series"] == [] and "No timed run made the latent" in panel["notes"][0]


def test_an_interrupted_run_leaves_nothing_behind(server, graph):
    measure(server, graph)
    prompt_id = server.queue(graph | {"sampler": sampler(steps=10000)})

    def stopped():
        server.request("/interrupt", {"prompt_id": prompt_id})
        return server.request(f"/history/{prompt_id}")

    wait_for(lambda: b"/10000" in server.log.read_bytes(), "the sampler's progress bar")
    kind, details = wait_for(stopped, "the interrupt")[prompt_id]["status"]["messages"][-1]
    assert (kind, details["node_id"]) == ("execution_interrupted", "sampler")
    run = measure(server, graph | {"sampler": sampler(steps=5)})
    assert run["fresh"] and len(run["step_ms"]) == 5


@pytest.fixture
def with_cache(comfy, graph, monkeypatch):
    from host.executor import Executor

    graph |= {"loader": node("StandInModel", family="kontext"), "text": node("StandInPrompt", family="kontext")}
    graph["empty"]["class_type"] = "EmptyLatentImage"  # the extra nodes are not loaded here
    return lambda kind: Executor(comfy, monkeypatch, kind)


def test_the_lru_cache_brings_back_an_earlier_seed(with_cache, graph):
    server = with_cache("LRU")
    first = measure(server, graph)
    measure(server, graph | {"sampler": sampler(seed=1)})
    back = measure(server, graph | {"report": report(baseline_latent=("sampler", 0))})
    assert back["replayed"] and (back["seed"], back["step_ms"]) == (0, first["step_ms"])


def test_without_a_cache_every_queue_measures(with_cache, graph):
    server = with_cache("NONE")
    first, second = measure(server, graph), measure(server, graph)
    assert first["fresh"] and second["fresh"] and not second["replayed"]
