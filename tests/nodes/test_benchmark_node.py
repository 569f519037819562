import json
import math
from pathlib import Path

import pytest
import torch

SMALL = "1x2x256x64"


def check_card(comfy, **widgets):
    output = comfy.execute("Int8Benchmark", **{"dtype": "fp16", "seconds": 1, "custom_shape": SMALL} | widgets)
    (panel,) = json.loads(json.dumps(output.ui["int8_benchmark"], allow_nan=False))
    assert output.args == (panel["markdown"], panel["json"])
    verdict = json.loads(panel["json"])["verdict"]
    assert verdict["outcome"] == panel["outcome"] and f"**{verdict['title']}.**" in panel["markdown"]
    assert "**PASS**" not in panel["markdown"]
    return panel


@pytest.fixture
def pretended(comfy, monkeypatch):
    """The reference is timed in the kernel's place. The list gets what is asked of the speed rule."""
    kernel, node, asked = comfy.module("kernel"), comfy.module("nodes.benchmark"), []
    monkeypatch.setattr("comfy.model_management.get_torch_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(kernel, "kernel_name", lambda *_: "a path")
    monkeypatch.setattr(kernel, "is_faster", lambda *_, **__: True)
    monkeypatch.setattr(kernel, "sparse_attention", lambda *_: None)  # float32 fails, since this is the CPU
    monkeypatch.setattr(node, "describe_rule", lambda *kind: asked.append(kind[1:4]) or "as measured")
    monkeypatch.setattr(node, "forget_rule", lambda device: asked.append("forget"))
    return asked


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_card_it_says_so_and_passes_nothing(comfy):
    panel = check_card(comfy)
    assert panel["title"].startswith("INT8 cannot run here: ") and panel["outcome"] == "cannot run"
    assert "RTX 20 or later" in panel["advice"][0] and panel["title"] in panel["markdown"]
    assert "PASS" not in json.dumps([panel["tables"], panel["markdown"], panel["json"]])
    stored = comfy.module("bench.results").Results.from_json(panel["json"])
    assert panel["title"] in comfy.module("bench.tables").markdown(stored)


def test_the_baseline_is_the_backend_in_use(comfy, pretended, monkeypatch):
    from comfy.ldm.modules import attention

    monkeypatch.setattr(attention, "optimized_attention", attention.attention_split)
    panel = check_card(comfy)
    assert "split attention, which you use now" in panel["title"]
    assert {row[0]: row[3] for row in panel["tables"][0]["rows"]}["split"] == "1.00x"
    for fact in ("- ComfyUI: ", "- kernel: a path", "- attention in use: split", torch.__version__, "| int8-fast |"):
        assert fact in panel["markdown"]
    assert "self-check of sparsity passed" in panel["markdown"]
    assert panel["outcome"] == "incomplete" and "float32 did not pass" in panel["title"]


@pytest.mark.parametrize("again", [False, True])
def test_it_shows_the_speed_rule_and_measures_it_again_only_on_request(comfy, pretended, again):
    panel = check_card(comfy, measure_rule_again=again)
    assert pretended == ["forget"] * again + [(torch.float16, 64, "fast"), (torch.float16, 64, "accurate")]
    note = "The speed rule for fast, with heads of 64: as measured."
    assert note in panel["notes"] and note in panel["markdown"] and note in panel["json"]


def test_a_lack_of_memory_heads_the_verdict(comfy, pretended, monkeypatch):
    def starve(*_, **__):
        raise torch.OutOfMemoryError

    for name in ("reference_attention", "sparse_attention"):
        monkeypatch.setattr(comfy.module("kernel"), name, starve)
    assert check_card(comfy)["title"].startswith(f"Incomplete: INT8 ran out of memory on {SMALL}; sparsity and")


def test_the_report_of_a_broken_install_holds_no_folder(comfy, monkeypatch):
    kernel = comfy.module("kernel")

    def refuse(*_):
        raise kernel.KernelUnavailable(f"NVRTC did not load ({Path(torch.__file__).resolve().with_name('nvrtc')})")

    monkeypatch.setattr(kernel, "kernel_name", refuse)
    monkeypatch.setattr("comfy.model_management.get_torch_device", lambda: torch.device("cuda"))
    panel = check_card(comfy)
    for report in (panel["markdown"], panel["json"]):
        assert "NVRTC did not load" in report and str(Path(torch.__file__).resolve().parent) not in report


@pytest.mark.gpu
def test_on_a_card_it_gives_a_verdict_and_a_report(comfy):
    panel = check_card(comfy, dtype="bf16", seconds=5, custom_shape="1x12x8192x128")
    assert "PyTorch attention, which you use now" in panel["title"]
    assert [row[-1] for row in panel["tables"][0]["rows"][:3]] == ["PASS"] * 3
    assert torch.cuda.get_device_name() in panel["markdown"]
    assert sum("tokens, measured against" in note for note in panel["notes"]) == 2
    assert {"The self-check of sparsity passed.", "The self-check of float32 passed."} <= set(panel["notes"])


def test_every_choice_is_a_shape_and_every_queue_runs(comfy):
    node = comfy.classes["Int8Benchmark"]
    names = {*node.define_schema().inputs[0].options, *comfy.module("nodes.benchmark").COMMON} - {"common"}
    assert {shape.name for shape in comfy.module("bench.shapes").select(names)} <= set(
        comfy.module("nodes.verdict").MODELS
    )
    assert math.isnan(node.fingerprint_inputs(shapes="flux"))


def test_a_bad_custom_shape_says_how_to_write_one(comfy):
    with pytest.raises(ValueError, match="BATCHxHEADSxTOKENSxDIM"):
        comfy.run("Int8Benchmark", custom_shape="big")


def test_an_interrupt_reaches_comfyui(comfy):
    from comfy import model_management

    model_management.interrupt_current_processing()
    with pytest.raises(model_management.InterruptProcessingException):
        comfy.run("Int8Benchmark", custom_shape=SMALL)
