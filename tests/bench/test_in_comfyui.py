import re

import torch

from int8_attention.bench import shapes
from int8_attention.bench.comfyui import call_time, step_time, two_samplers
from int8_attention.bench.comfyui.host import Host
from int8_attention.bench.meters import Stopwatch
from int8_attention.bench.quality.video import Grid


def test_step_time_reports_every_row(comfy, capsys, monkeypatch):
    monkeypatch.setattr(step_time, "PLANS", dict.fromkeys(step_time.PLANS, step_time.Plan(0, {2: 2})))
    monkeypatch.setattr(step_time, "RUN_STEPS", 1)
    monkeypatch.setattr(step_time, "TIMER_STEPS", 1)
    for name in step_time.PLANS:
        step_time.run(Host(comfy, tiny=True), name)
    printed = capsys.readouterr().out
    for row in ("stock", "fast", "accurate"):
        times = re.findall(rf"^  {row} +([\d.]+) ms", printed, re.MULTILINE)
        assert len(times) == 2 and all(float(time) > 0 for time in times), row
    costs = re.findall(r"^  (.+): [+-][\d.]+% of the run", printed, re.MULTILINE)
    assert costs == ["guard, 2 steps", "timer", "guard, 2 steps"]


def test_call_time_reports_each_shape(comfy, capsys, monkeypatch):
    monkeypatch.setattr(call_time, "ROUND_MS", 0)
    call_time.run(Host(comfy, tiny=True), shapes.select(["1x2x64x64", "1x2x96x32x40"]))
    assert len(re.findall(r"stock +[\d.]+ ms, through the node [\d.]+x", capsys.readouterr().out)) == 2
    assert comfy.last_event("summary")["int8_calls"] > 2


def test_two_samplers_in_comfyui_make_the_small_models_own_video(comfy, small_wan):
    def attend(q, k, v, _layer):
        return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())

    host, grid = Host(comfy, tiny=True), Grid(2, 2, 3)
    work = two_samplers.as_workload(small_wan, grid, 1, 16, torch.float32)
    latent, _ = two_samplers.sample(host, work, [work.model] * 2, Stopwatch(host.device))
    expected, sigmas = grid.noise(0)[None], torch.tensor([1, 15 / 16, 5 / 6, 5 / 8, 0])
    for step in range(4):
        expected = expected + (sigmas[step + 1] - sigmas[step]) * small_wan(expected, sigmas[step : step + 1], attend)
    assert torch.dist(work.model.model.process_latent_in(latent), expected) < 0.005 * expected.norm()


def test_two_samplers_say_whether_the_node_was_sparse(comfy, small_wan, capsys, monkeypatch):
    monkeypatch.setattr(two_samplers, "SPARSITIES", ("off", "balanced"))
    two_samplers.run(Host(comfy, tiny=True), small_wan, Grid(1, 2, 2))
    printed = capsys.readouterr().out
    assert re.search(r"^  off .* 1.000x off +[\d.]+ dB, probed density none and none$", printed, re.MULTILINE)
    assert re.search(r"^  balanced .* dB, probed density .* and \d+%$", printed, re.MULTILINE)
