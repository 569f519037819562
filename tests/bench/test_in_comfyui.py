import re

from int8_attention.bench import shapes
from int8_attention.bench.comfyui import call_time, step_time
from int8_attention.bench.comfyui.host import Host


def test_step_time_reports_every_row(comfy, capsys):
    for name in step_time.PLANS:
        step_time.run(Host(comfy, tiny=True), name)
    printed = capsys.readouterr().out
    for row in ("stock", "fast", "accurate"):
        times = re.findall(rf"^  {row} +([\d.]+) ms", printed, re.MULTILINE)
        assert len(times) == 2 and all(float(time) > 0 for time in times), row
    costs = re.findall(r"^  (.+): [+-][\d.]+% of the run", printed, re.MULTILINE)
    assert costs == ["guard, 20 steps", "guard, 4 steps", "timer", "guard, 20 steps", "guard, 4 steps"]


def test_call_time_reports_each_shape(comfy, capsys):
    call_time.run(Host(comfy, tiny=True), shapes.select(["1x2x64x64", "1x2x96x32x40"]))
    assert len(re.findall(r"stock +[\d.]+ ms, through the node [\d.]+x", capsys.readouterr().out)) == 2
    assert comfy.last_event("summary")["int8_calls"] > 2
