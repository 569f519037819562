"""What was written against a release keeps working, and what was stored with it opens whole."""

import json
import shutil
from collections import Counter

import pytest
import release

from int8_attention.bench import output
from int8_attention.bench.cli import main
from int8_attention.bench.quality.scores import Scores

FOLDERS = sorted(release.RELEASES.iterdir())
# Saved workflows hold their own value, and the graded tolerance stands in for the warm-up of a program that gave none.
NEW_DEFAULTS = ("/Int8Attention/inputs/sparse_warm_up/default", "/diffusers.enable/defaults/warm_up")


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def recorded(request):
    return {path.stem: json.loads(path.read_text("utf-8")) for path in request.param.glob("*.json")}


def breaks(old, new, path=""):
    """Where `new` takes from `old`. Lists may grow at the end, choices and ranges widen, and less be required."""
    key = path.rpartition("/")[2]
    if isinstance(old, dict):
        lost = [f"{path}/{name} is gone" for name in old if name not in new]
        return lost + [found for name in old if name in new for found in breaks(old[name], new[name], f"{path}/{name}")]
    if key == "choices":
        kept = set(old) <= set(new)
    elif key == "required":
        kept = set(old) >= set(new)
    elif key in ("min", "max"):
        kept = new <= old if key == "min" else new >= old
    elif path in NEW_DEFAULTS:
        kept = float(new) == 0
    else:
        kept = old == (new[: len(old)] if isinstance(old, list) else new)
    return [] if kept else [f"{path} was {old}, and is {new}"]


def leaves(value, path=()):
    """Every value of a JSON document, by its path."""
    if not isinstance(value, (dict, list)):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


def lost_values(old, new):
    now = leaves(new)
    return {path: leaf for path, leaf in leaves(old).items() if path != ("version",) and now.get(path, ...) != leaf}


@pytest.mark.parametrize(
    ("old", "allowed", "refused"),
    [
        ({"f": {}}, {"f": {}, "g": {}}, {"g": {}}),
        ({"widgets": ["a", "b"]}, {"widgets": ["a", "b", "c"]}, {"widgets": ["a", "c", "b"]}),
        ({"choices": ["a", "b"]}, {"choices": ["c", "b", "a"]}, {"choices": ["a"]}),
        ({"required": ["a"]}, {"required": []}, {"required": ["a", "b"]}),
        ({"min": 1}, {"min": 0}, {"min": 2}),
        ({"max": 1}, {"max": 2}, {"max": 0}),
        ({"default": 1}, {"default": 1}, {"default": 2}),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(old, allowed, refused):
    assert not breaks(old, allowed) and breaks(old, refused)


def test_functions_and_constants(recorded):
    assert breaks(recorded["interface"]["python"], release.python_interface()) == []


def test_commands_and_flags(recorded):
    assert breaks(recorded["interface"]["command"], release.command_interface()) == []


def test_node_ids_inputs_and_widget_order(recorded, comfy):
    assert breaks(recorded["interface"]["nodes"], release.node_interface(comfy)) == []


def test_saved_workflows_give_each_input_a_value_that_it_takes(recorded, comfy):
    today = release.node_interface(comfy)
    nodes = [node for workflow in recorded["workflows"].values() for node in workflow]
    assert nodes
    for node in nodes:
        schema, values = today[node["type"]], list(node.get("widgets_values", ()))
        given = {link["name"] for link in node.get("inputs", ())}
        assert all(schema["inputs"][link["name"]]["type"] == link["type"] for link in node.get("inputs", ()))
        for name in schema["widgets"]:
            if values:
                widget, value = schema["inputs"][name], values.pop(0)
                assert value in widget.get("choices", [value]), (node["type"], name)
                assert widget.get("min", value) <= value <= widget.get("max", value), (node["type"], name)
                given.add(name)
                del values[: widget.get("control", 0)]
        assert not values and given >= set(schema["required"]), node["type"]


def test_benchmark_results_open_whole(recorded, tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(recorded["results"]))
    assert lost_values(recorded["results"], json.loads(output.read(path).to_json())) == {}
    assert main(["report", str(path)]) == 0
    error = recorded["results"]["rows"][0]["cells"][0]["errors"]["relative_l2"]
    assert f"| {error:.2%} |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("path", sorted(release.RELEASES.glob("*/quality.json")), ids=lambda path: path.parent.name)
def test_quality_results_open_whole(path, tmp_path):
    stored = json.loads(path.read_bytes())
    assert lost_values(stored, json.loads(Scores.from_json(path.read_bytes()).to_json())) == {}
    assert main(["report", shutil.copy(path, tmp_path)]) == 0
    assert f"| {stored['rows'][-1]['figures']['relative_l2']:.2%} |" in (tmp_path / "quality.md").read_text()


def test_a_profile_opens_whole_from_a_file_and_from_pasted_text(recorded, comfy):
    text, path = json.dumps(recorded["profile"]), comfy.base / "input" / "int8_profiles" / "released.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    try:
        loaded = comfy.run("Int8LoadProfile", profile="input/released.json")[0]
    finally:
        path.unlink()
    for schedule in (loaded, comfy.run("Int8Schedule", scales=text)[0]):
        assert lost_values(recorded["profile"], json.loads(schedule.to_json())) == {}


def test_a_profile_routes_as_it_did_and_the_timing_report_keeps_its_fields(recorded, comfy, flux):
    def precisions(report):
        rows = report["runs"][0]["routing"]["int8"]
        return sum((Counter({row["precision"]: row["calls"]}) for row in rows), Counter())

    def fields(report):
        return {tuple(key for key in path if isinstance(key, str)) for path in leaves(report | {"notes": 0})}

    old = recorded["timing"]
    new = release.timed_run(comfy, flux, comfy.run("Int8Schedule", scales=json.dumps(recorded["profile"]))[0])
    assert len(precisions(old)) > 1 and precisions(new) == precisions(old)
    assert fields(old) - fields(new) == set()
    assert (new["format"], new["version"]) == (old["format"], old["version"])
