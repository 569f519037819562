"""What users of a release depend on. Run as a script, it records this checkout's in releases/VERSION."""

import argparse
import functools
import inspect
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import conftest  # noqa: F401 (it loads the checkout as int8_attention)

from checkout import ROOT
from host import comfyui, models

from int8_attention import kernel
from int8_attention.bench import cli, peers, shapes
from int8_attention.bench.contenders import variants
from int8_attention.bench.quality import weights
from int8_attention.bench.quality.model import SmallWan
from int8_attention.bench.results import Results
from int8_attention.bench.runner import Benchmark
from int8_attention.kernel import diffusers

RELEASES = Path(__file__).resolve().parent / "releases"
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
STEPS = 3


def python_interface():
    names = {name: getattr(kernel, name) for name in kernel.__all__}
    names |= {f"diffusers.{name}": getattr(diffusers, name) for name in (*diffusers.__all__, "ENGINES")}
    names["layers.Int8Attention.forward"] = kernel.layers.Int8Attention.forward
    return {name: _describe(value) for name, value in names.items()}


def _describe(value):
    if isinstance(value, (tuple, dict)):
        return {"choices": list(value)}
    if isinstance(value, int):
        return {"max": value}
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"choices": [base.__name__ for base in value.__mro__]}
    if not inspect.isfunction(value):
        return {}
    parameters = [each for each in inspect.signature(value).parameters.values() if each.kind is not each.VAR_KEYWORD]
    return {
        "positions": [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY],
        "defaults": {each.name: repr(each.default) for each in parameters if each.default is not each.empty},
        "required": [each.name for each in parameters if each.default is each.empty],
    }


def command_interface():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    commands = next(action.choices for action in parse.call_args.args[0]._actions if action.dest == "command")
    described = {
        name: {
            flag: {"nargs": action.nargs, "choices": list(action.choices or ())}
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, parser in commands.items()
    }
    return described | {"shapes": {"choices": [*shapes.GROUPS, *shapes.SHAPES]}}


def node_interface(comfy):
    return {name: _describe_node(node) for name, node in comfy.classes.items() if name.startswith("Int8")}


def _describe_node(node):
    declared, inputs = node.INPUT_TYPES(), {}
    for name, (kind, options) in (declared["required"] | declared.get("optional", {})).items():
        inputs[name] = {"type": kind, **{key: options[key] for key in ("default", "min", "max") if key in options}}
        if options.get("control_after_generate"):
            inputs[name]["control"] = True  # a second value in saved workflows
        if kind == "COMBO" and name not in ("sampler_name", "scheduler", "profile"):  # these are the machine's
            inputs[name]["choices"] = options["options"]
    return {
        "inputs": inputs,
        "widgets": [name for name, described in inputs.items() if described["type"] in WIDGET_TYPES],
        "required": list(declared["required"]),
        "outputs": list(node.RETURN_TYPES),
    }


def timed_run(comfy, work, schedule):
    """The timing report of a run on a profile."""
    (model,) = comfy.run("Int8Attention", model=work.model, engine="reference", timestep_scales=True, schedule=schedule)
    timed, timing = comfy.run("Int8StepTimer", model=model)
    return json.loads(comfy.run("Int8TimingReport", latent=work.sample(timed, steps=STEPS), timing=timing)[2])


def _mixed_profile(comfy, work):
    """Calibrated to a budget that half of the calls meet, so that it has more than one precision."""
    links = {"model": work.model, "positive": work.positive, "negative": work.negative, "latent_image": work.latent}
    calibrate = functools.partial(comfy.run, "Int8Calibrate", **links, steps=STEPS, engine="reference")
    errors = [error for level in json.loads(calibrate()[0].to_json())["levels"] for error in level["errors"]]
    return calibrate(error_budget=statistics.median(errors))[0]


def _benchmark_results():
    """The command times nothing without a card, so the reference is timed here."""
    results, ours = Results({"card": "no GPU"}, peers.SDPA.name), variants(kernel, kernel.PRECISIONS)
    benchmark = Benchmark(torch.device("cpu"), ours, [peers.SDPA], shapes.select(["smoke"]), ["bf16"], rounds=3)
    list(benchmark.run(results, lambda *_: None))
    return json.loads(results.to_json())


def _quality_results(scratch):
    """Of untrained weights, which give the file the same fields."""
    path, folder = scratch / "model.safetensors", scratch / "quality"
    weights.save(SmallWan(), path)
    small = "--engine reference --grid 2 8 16 --steps 2 --seeds 2 --variants fast balanced --peers"
    cli.main(["quality", "--weights", str(path), "--output", str(folder), *small.split()])
    return json.loads((folder / "quality.json").read_text("utf-8"))


def _record(scratch):
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)[1]
    folder = RELEASES / version
    folder.mkdir(parents=True)
    comfy = comfyui.load(scratch, cpu=True)
    work = models.tiny("flux")
    schedule = _mixed_profile(comfy, work)
    workflows = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(ROOT.glob("workflows/*.json"))}
    files = {
        "interface": {"python": python_interface(), "command": command_interface(), "nodes": node_interface(comfy)},
        "profile": json.loads(comfy.run("Int8SaveProfile", schedule=schedule)[0]),
        "timing": timed_run(comfy, work, schedule),
        "results": _benchmark_results(),
        "quality": _quality_results(scratch),
        "workflows": {
            name: [node for node in workflow["nodes"] if node["type"].startswith("Int8")]
            for name, workflow in workflows.items()
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _record(Path(temporary))
