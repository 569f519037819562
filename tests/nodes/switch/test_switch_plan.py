"""Which links get the switch's node, and what the changed prompt looks like from outside."""

import copy
import json

import pytest


class Anything(str):
    """As many packs declare a link of any type."""

    __hash__ = str.__hash__

    def __ne__(self, other):
        return False


def node_class(outputs, category="testing", **inputs):
    declared = {"required": {name: (kind,) for name, kind in inputs.items()}}
    return type("Node", (), {"RETURN_TYPES": outputs, "CATEGORY": category, "INPUT_TYPES": lambda: declared})


OTHERS = {
    "Guider": node_class(("GUIDER",), model="MODEL", model_negative="MODEL"),
    "SamplerAdvanced": node_class(("LATENT",), guider="GUIDER", sigmas="SIGMAS"),
    "Scheduler": node_class(("SIGMAS",), model="MODEL", steps="INT"),
    "AddNoise": node_class(("LATENT",), model="MODEL"),
    "Conditioner": node_class(("MODEL", "LATENT"), model="MODEL"),
    "Detailer": node_class(("IMAGE",), model="MODEL"),
    "Efficient": node_class(("MODEL", "LATENT"), model="MODEL", steps="INT"),
    "Merge": node_class(("MODEL",), model1="MODEL", model2="MODEL"),
    "Save": node_class((), model="MODEL"),
    "Fit": node_class(("IMAGE",), "model/training", model="MODEL", steps="INT"),
    "Either": node_class((Anything("*"),), a=Anything("*"), b=Anything("*")),
    "ToPipe": node_class(("PIPE",), model="MODEL"),
    "FromPipe": node_class(("MODEL",), pipe="PIPE"),
    "WanLoader": node_class(("WANVIDEOMODEL",)),
    "WanText": node_class(("WANVIDEOTEXTEMBEDS",), model_to_offload="WANVIDEOMODEL"),
    "WanSampler": node_class(("LATENT",), model="WANVIDEOMODEL", text_embeds="WANVIDEOTEXTEMBEDS"),
    "PipeLoader": node_class(("PIPE",)),
    "PipeSampler": node_class(("PIPE", "IMAGE"), pipe="PIPE"),
}


@pytest.fixture
def plan(comfy, monkeypatch):
    for name, cls in OTHERS.items():
        monkeypatch.setitem(comfy.classes, name, cls)
    return comfy.module("nodes.switch.plan").plan


def prompt(**nodes):
    """Each node is a type and its inputs, where a tuple is a link. The loaders `a` and `b` are always there."""
    nodes = {name: ("UNETLoader", {"unet_name": name}) for name in "ab"} | nodes
    return {
        name: {"class_type": kind, "inputs": {k: list(v) if isinstance(v, tuple) else v for k, v in inputs.items()}}
        for name, (kind, inputs) in nodes.items()
    }


def takes(kind, source, **inputs):
    return kind, {"model": (source, 0), **inputs}


def sampler(source, **inputs):
    return takes("KSampler", source, steps=2, **inputs)


def spliced(made):
    return {f"{link.node}.{link.name}" for link in made.links}


def test_samplers_of_any_pack_are_reached_where_the_model_last_travels_alone(plan):
    made = plan(
        prompt(
            plain=sampler("a"),
            guider=takes("Guider", "a", model_negative=("b", 0)),
            sigmas=takes("Scheduler", "a", steps=2),
            first=("SamplerAdvanced", {"guider": ("guider", 0), "sigmas": ("sigmas", 0)}),
            second=("SamplerAdvanced", {"guider": ("guider", 0), "sigmas": ("sigmas", 0)}),
            detailer=takes("Detailer", "a"),
            efficient=takes("Efficient", "a", steps=2),
            either=("Either", {"a": ("a", 0), "b": ("b", 0)}),
            chosen=sampler("either"),
            pipe=takes("ToPipe", "b"),
            piped=("PipeSampler", {"pipe": ("pipe", 0)}),
            again=("PipeSampler", {"pipe": ("piped", 0)}),
        )
    )
    assert made.served == ["plain", "first", "second", "detailer", "efficient", "chosen", "piped", "again"]
    takers = ("plain", "guider", "detailer", "efficient", "chosen", "pipe")
    assert spliced(made) == {f"{name}.model" for name in takers} and len(made.links) == 6 and not made.left


def test_wanvideowrappers_sampler_gets_the_node_for_its_model_type_unless_it_has_one(comfy, plan):
    text = ("WanText", {"model_to_offload": ("wan", 0)})
    queued = prompt(wan=("WanLoader", {}), text=text, sample=takes("WanSampler", "wan", text_embeds=("text", 0)))
    made = plan(queued)
    changed = comfy.module("nodes.switch.splice").SplicedPrompt(queued, made.links, {})
    assert spliced(made) == {"sample.model"}
    assert changed[changed["sample"]["inputs"]["model"][0]]["class_type"] == "Int8WanVideoWrapper"
    own = prompt(wan=("WanLoader", {}), own=takes("Int8WanVideoWrapper", "wan"), sample=takes("WanSampler", "own"))
    assert not plan(own).links


def test_training_merging_saving_and_other_users_of_the_model_get_it_plain(plan):
    made = plan(
        prompt(
            merge=("Merge", {"model1": ("a", 0), "model2": ("b", 0)}),
            save=takes("Save", "merge"),
            fit=takes("Fit", "merge", steps=2),
            noise=takes("AddNoise", "merge"),
            conditioner=takes("Conditioner", "merge"),
            sample=sampler("conditioner"),
        )
    )
    assert spliced(made) == {"sample.model"}


def test_the_workflows_own_node_decides_for_its_model_and_no_other(plan):
    made = plan(
        prompt(
            own=takes("Int8Attention", "a", start_percent=1.0),
            pipe=takes("ToPipe", "own"),
            unpacked=("FromPipe", {"pipe": ("pipe", 0)}),
            patched=sampler("unpacked"),
            stock=sampler("a"),
            same_file=("UNETLoader", {"unet_name": "a"}),
            stock_too=sampler("same_file"),
            refiner=sampler("b", latent_image=("patched", 0)),
        )
    )
    assert made.served == ["refiner"]
    assert made.left["patched"] == "it has its own INT8 Attention (#own)"
    assert "elsewhere (#own)" in made.left["stock"] and "elsewhere (#own)" in made.left["stock_too"]


def test_a_bypassed_node_in_a_subgraph_keeps_the_switch_away_but_not_one_in_an_unused_subgraph(plan):
    subgraphs = {"subgraphs": [{"id": "inner", "nodes": [{"id": 2, "type": "Int8Attention", "mode": 4}]}]}
    queued = prompt(sample=sampler("a"))
    assert plan(queued, {"nodes": [], "definitions": subgraphs}).served == ["sample"]
    made = plan(queued, {"nodes": [{"id": 8, "type": "inner"}], "definitions": subgraphs})
    assert not made.links and "(#8:2) is bypassed or muted" in made.left["sample"]


@pytest.mark.parametrize(
    "measuring",
    [
        {"m": ("Int8Compare", {"reference": ("first", 0)})},
        {"m": ("Int8TimingReport", {"baseline_latent": ("first", 0)})},
        {"m": ("Int8Calibrate", {"model": ("a", 0), "steps": 2, "latent_image": ("first", 0)})},
        {"m": takes("Int8CalibrateModel", "a"), "first": sampler("m")},
    ],
    ids=["compare", "baseline", "calibrate", "calibrate model"],
)
def test_what_is_compared_or_calibrated_stays_as_it_is(plan, measuring):
    timed = ("Int8TimingReport", {"latent": ("other", 0)})
    made = plan(prompt(**{"first": sampler("a"), "other": sampler("a"), "timed": timed, **measuring}))
    assert made.served == ["other"] and list(made.left) == ["first"] and "(#m)" in made.left["first"]


def test_a_sampler_out_of_reach_is_named_and_a_link_that_comfyui_refuses_is_kept(plan):
    made = plan(prompt(load=("PipeLoader", {}), piped=("PipeSampler", {"pipe": ("load", 0)})))
    assert not made.links and "MODEL link" in made.left["piped"]
    assert not plan(prompt(wrong=("KSampler", {"positive": ("a", 0)}))).links


def test_the_added_nodes_are_run_but_never_written(comfy, plan):
    queued = prompt(first=sampler("a"), second=sampler("a", latent_image=("first", 0)))
    text = json.dumps(queued)
    changed = comfy.module("nodes.switch.splice").SplicedPrompt(queued, plan(queued).links, {"precision": "fast"})
    (added,) = set(changed) - set(queued)
    assert changed["first"]["inputs"]["model"] == changed["second"]["inputs"]["model"] == [added, 0]
    assert changed[added]["inputs"] == {"model": ["a", 0], "precision": "fast"}
    assert json.dumps(queued) == json.dumps(changed) == json.dumps(copy.deepcopy(changed)) == text
    assert json.dumps(changed, indent=1) == json.dumps(queued, indent=1)


def test_the_node_passes_on_what_is_no_diffusion_model_or_is_patched_already(comfy, flux):
    (patched,) = comfy.run("Int8Attention", model=flux.model)
    for model in (patched, object(), None):
        assert comfy.run("Int8Switch", model=model)[0] is model
