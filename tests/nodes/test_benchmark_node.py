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
    return panel


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_card_it_says_so_and_passes_nothing(comfy):
    panel = check_card(comfy)
    assert panel["title"].startswith("INT8 cannot run here: ") and not panel["helps"]
    assert "RTX 20 or later" in panel["advice"][0] and panel["title"] in panel["markdown"]
    assert "PASS" not in json.dumps([panel["tables"], panel["markdown"]])


def test_the_baseline_is_the_backend_in_use(comfy, monkeypatch):
    from comfy.ldm.modules import attention

    kernel = comfy.module("kernel")
    monkeypatch.setattr("comfy.model_management.get_torch_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(kernel, "kernel_name", lambda *_: "a path")
    monkeypatch.setattr(kernel, "is_faster", lambda *_, **__: True)
    monkeypatch.setattr(kernel, "sparse_attention", lambda *_: None)  # float32 fails, since this is the CPU
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_split)
    panel = check_card(comfy)
    assert "split attention, which you use now" in panel["title"]
    assert {row[0]: row[3] for row in panel["tables"][0]["rows"]}["split"] == "1.00x"
    for fact in ("- ComfyUI: ", "- kernel: a path", "- attention in use: split", torch.__version__, "| int8-fast |"):
        assert fact in panel["markdown"]
    assert "self-check of sparsity passed" in panel["markdown"] and "self-check of float32 failed" in panel["markdown"]
    assert "does without float32" in panel["advice"][-1]


def test_the_report_of_a_broken_install_holds_no_folder(comfy, monkeypatch):
    kernel = comfy.module("kernel")

    def refuse(*_):
        raise kernel.KernelUnavailable(f"NVRTC did not load ({Path(torch.__file__).resolve().with_name('nvrtc')})")

    monkeypatch.setattr(kernel, "kernel_name", refuse)
    monkeypatch.setattr("comfy.model_management.get_torch_device", lambda: torch.device("cuda"))
    report = check_card(comfy)["markdown"]
    assert "NVRTC did not load" in report and str(Path(torch.__file__).resolve().parent) not in report


@pytest.mark.gpu
def test_on_a_card_it_gives_a_verdict_and_a_report(comfy):
    panel = check_card(comfy, dtype="bf16", seconds=5, custom_shape="1x12x8192x128")
    assert "PyTorch attention, which you use now" in panel["title"]
    assert [row[-1] for row in panel["tables"][0]["rows"][:3]] == ["PASS"] * 3
    assert torch.cuda.get_device_name() in panel["markdown"]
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
