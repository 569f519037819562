import json
import math

import pytest
import torch

SMALL = "1x2x256x64"


def test_it_checks_the_kernel_beside_comfyuis_backend(comfy):
    output = comfy.execute("Int8Benchmark", dtype="fp16", seconds=1, custom_shape=SMALL)
    (panel,) = json.loads(json.dumps(output.ui["int8_benchmark"], allow_nan=False))
    (table,) = panel["tables"]
    assert panel["passed"] and output.args == (panel["markdown"], panel["json"])
    assert table["columns"] == ["Kernel", "ms", "TOPS", "Speed-up", "Error", "Check"]
    assert [(row[0], row[5]) for row in table["rows"][:3]] == [
        ("int8-fast", "PASS"),
        ("int8-accurate", "PASS"),
        ("pytorch", "PASS"),
    ]
    assert table["rows"][2][3] == ("1.00x" if torch.cuda.is_available() else "-")
    assert any("No supported GPU" in note for note in panel["notes"]) != torch.cuda.is_available()


def test_every_choice_is_a_shape_and_every_queue_runs(comfy):
    node = comfy.classes["Int8Benchmark"]
    assert all(comfy.module("bench.shapes").select([name]) for name in node.define_schema().inputs[0].options)
    assert math.isnan(node.fingerprint_inputs(shapes="flux"))


def test_a_bad_custom_shape_says_how_to_write_one(comfy):
    with pytest.raises(ValueError, match="BATCHxHEADSxTOKENSxDIM"):
        comfy.run("Int8Benchmark", custom_shape="big")


def test_an_interrupt_reaches_comfyui(comfy):
    from comfy import model_management

    model_management.interrupt_current_processing()
    with pytest.raises(model_management.InterruptProcessingException):
        comfy.run("Int8Benchmark", custom_shape=SMALL)
