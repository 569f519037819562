import math

import numpy as np
import pytest
import torch

from int8_attention import kernel
from int8_attention.nodes.routing import probe, unquantized
from int8_attention.nodes.routing.call import Call
from int8_attention.nodes.routing.guard import Guard
from int8_attention.nodes.schedules.calibration import SCALES, decide

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_sampled_rows_are_in_range_and_spread_out():
    for queries in (*range(1, 200), 4096, 4608, 32760):
        for turn in (0, 1, 19):
            rows = range(queries)[probe.sample_rows(queries, 32, turn)]
            assert len(rows) == min(32, queries)
            assert rows[-1] - rows[0] >= (queries - 1) // 2
        assert queries - 1 in range(queries)[probe.sample_rows(queries, 32)]
    assert len({row % 64 for row in range(4096)[probe.sample_rows(4096, 32)]}) == 32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("held_bytes", [0, probe.MAX_HELD_BYTES])
def test_each_layer_reads_as_its_worst_head(device, held_bytes, monkeypatch):
    monkeypatch.setattr(probe, "MAX_HELD_BYTES", held_bytes)
    torch.manual_seed(0)
    masks = {"keys": torch.arange(200) < 150, "dense": torch.randn(2, 1, 300, 200).bfloat16(), "fp32": torch.randn(200)}
    layers = {"plain": (8, 128, None), "grouped": (2, 64, None), "odd dim": (8, 20, None), "again": (8, 128, None)}
    layers |= {
        name: (8, 40, mask.to(device).view(-1, 1, *(mask.shape[2:] or (1, 200)))) for name, mask in masks.items()
    }
    probes, expected = probe.Probes(), {}
    for number, (name, (kv_heads, dim, mask)) in enumerate(layers.items(), 1):
        sizes = ((2, 300, 8, dim), (2, 200, kv_heads, dim), (2, 200, kv_heads, dim))
        q, k, v = (torch.randn(size).to(device, torch.bfloat16).transpose(1, 2) for size in sizes)
        result = kernel.exact_attention(q, k, v, mask, scale=0.1)
        expected[name] = 0.05 * number
        result[1, 5] *= 1 + expected[name]
        probes.add(name, Call(q, k, v, mask, 0.1), result.bfloat16(), turn=number)
    readings, finite = probes.read(torch.ones(3, device=device))
    assert {name: reading.error for name, reading in readings} == pytest.approx(expected, abs=0.004)
    assert finite


def small_call(device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 3, 300, 64, generator=generator).to(device, torch.bfloat16) for _ in range(3))
    return Call(q, k, v, None, None), kernel.exact_attention(q, k, v).bfloat16()


@pytest.mark.parametrize("device", DEVICES)
def test_readings_sent_early_look_at_the_output_only_after_meeting_nan(device):
    call, result = small_call(device)
    good, bad = torch.ones(3, device=device), torch.full((3,), math.nan, device=device)

    def finite(output):
        probes = probe.Probes()
        probes.add("layer", call, result, turn=0)
        probes.send(result)
        return probes.read(output)[1]

    assert finite(bad)
    result[0, 0, 0] = math.nan  # a row that is not sampled
    assert finite(good) and not finite(bad)


@pytest.mark.gpu
@pytest.mark.parametrize(("factor", "mended"), [(1.05, False), (1.2, True), (math.inf, True), (math.nan, True)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("batch", "keys", "dim"), [(1, 300, 128), (3, 77, 40), (2, 2100, 160)])
def test_a_result_is_mended_only_if_it_is_over_the_threshold(factor, mended, dtype, batch, keys, dim):
    torch.manual_seed(0)
    q = torch.randn(batch, 3, 300, dim, device="cuda", dtype=dtype)
    k, v = torch.randn(batch, keys, 2, 3, dim, device="cuda", dtype=dtype).transpose(1, 3).unbind(2)
    call, exact = Call(q, k, v, None, 0.1), kernel.exact_attention(q, k, v, scale=0.1)
    result = exact.to(dtype)
    result[-1, 1, : None if math.isfinite(factor) else 1] *= factor  # the first row is not sampled
    before = result.clone()
    with torch.autocast("cuda", torch.float16):
        assert probe.can_mend(call)
        error, _ = probe.probe_and_mend(call, result, turn=0, max_error=0.1).read()
    assert (error <= 0.1) == torch.equal(result, before) == (not mended)
    assert probe.worst_head(result, exact)[0] < (0.01 if mended else 0.06)


@pytest.mark.gpu
def test_large_masked_and_grouped_calls_are_not_mended():
    call, _ = small_call("cuda")
    assert probe.can_mend(call)
    assert not probe.can_mend(call._replace(q=call.q[:, :, :1].expand(-1, -1, 1_000_000, -1)))
    assert not probe.can_mend(call._replace(mask=torch.ones(1, 1, 1, 300, dtype=torch.bool, device="cuda")))
    assert not probe.can_mend(call._replace(k=call.k[:, :1], v=call.v[:, :1]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "rows", "keys", "dim"),
    [(1, 24, 32, 4352, 128), (2, 5, 32, 4099, 64), (1, 12, 7, 32760, 128), (2, 4, 32, 2049, 40), (1, 1, 1, 2048, 256)],
)
def test_without_flash_the_keys_are_split(monkeypatch, dtype, token_major, batch, heads, rows, keys, dim):
    monkeypatch.setattr(unquantized, "can_use_flash_attention", lambda _: False)
    torch.manual_seed(0)
    q, k, v = (torch.randn(batch, n, heads, dim).to("cuda", dtype).transpose(1, 2) for n in (rows, keys, keys))
    k[:, :, -100:] *= 2  # parts of unequal weight
    k[:, :, -1] = q[:, :, 0] / 2  # a key that is left over counts too
    call = Call(*(t if token_major else t.contiguous() for t in (q, k, v)), None, 0.2)
    assert unquantized._part_count(call) or 2 * batch * heads > torch.cuda.get_device_properties().multi_processor_count
    error = probe.worst_head(unquantized.unquantized(call), kernel.exact_attention(q, k, v, scale=0.2))[0]
    assert error < torch.finfo(dtype).eps


def test_a_head_of_zeros_has_no_error():
    assert probe.worst_head(torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 4, 8))[0] == 0


@pytest.mark.parametrize(
    ("steps", "queries", "probed"),
    [(20, 4608, [0, 10]), (40, 4608, [0, 14, 28]), (20, 32760, [0, 4, 8, 12, 16]), (4, 4608, [0, 2]), (1, 64, [0])],
)
def test_long_calls_are_probed_more_often(steps, queries, probed):
    guard, due = Guard(0.1, steps), []
    layer = guard.new_layer(0, queries)
    for step in range(steps):
        if layer.is_due(0, 1.0, step):
            due.append(step)
            guard.approve([((layer, 0, 1.0), probe.Reading(0.01, 1.0))], step)
    assert due == probed


def test_a_layer_is_not_blamed_for_spoiled_inputs():
    readings = [("good", (0.01, 1)), ("source", (math.nan, 1)), ("later", (math.nan, math.nan))]
    culprits = Guard(0.1, 4).culprits([(name, probe.Reading(*pair)) for name, pair in readings], output_finite=False)
    assert [name for name, _ in culprits] == ["source"]


def test_calibration_takes_a_scale_only_if_held_out_rows_agree():
    errors = np.full((2, len(SCALES), 2), 0.02)
    errors[0, 2] = (0.01, 0.0199)
    assert decide(errors, 0.03) == (1.0, "fast")
    errors[0, 2] = (0.01, 0.012)
    assert decide(errors, 0.03) == (SCALES[2], "fast")
    errors[1, 0] = 0.005
    assert decide(errors, 0.011) == (1.0, "accurate")
    assert decide(errors, 0.001) == (1.0, "stock")
