import math

import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.policy import Call, probe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_call(device="cpu", queries=300, key_heads=4, dim=64, dtype=torch.bfloat16, **more):
    generator = torch.Generator().manual_seed(0)
    sizes = ((2, queries, 4, dim), (2, 200, key_heads, dim), (2, 200, key_heads, dim))
    return Call(*(torch.randn(size, generator=generator).to(device, dtype).transpose(1, 2) for size in sizes), **more)


def exact(call):
    return kernel.exact_attention(*call[:4], scale=call.scale, causal=call.causal)


@pytest.mark.parametrize("count", [64, 256])
def test_rows_are_distinct_in_range_and_change_with_the_seed(count):
    for queries in (*range(1, 300), 4096, 4608, 32760, 300_000):
        rows = probe.sample_rows(queries, count, seed=queries)
        assert rows == sorted(set(rows)) and len(rows) == min(count, queries) and 0 <= rows[0] <= rows[-1] < queries
    assert len(set(probe.sample_rows(32760, count, 1)) & set(probe.sample_rows(32760, count, 2))) < count / 2


@pytest.mark.parametrize("frames", [8, 16, 21, 31, 32, 33, 63, 64])
@pytest.mark.parametrize("frame", [64, 128, 1560])
def test_rows_reach_every_part_of_a_frame(frames, frame):
    for seed in range(5):
        assert {4 * (row % frame) // frame for row in probe.sample_rows(frames * frame, 64, seed)} == {0, 1, 2, 3}


@pytest.mark.parametrize("group", [range(8), range(60, 160), range(512, 1400), range(49_990, 50_000)], ids=str)
def test_rows_reach_small_groups_near_the_ends(group):
    assert all(any(row in group for row in probe.sample_rows(50_000, 64, seed)) for seed in range(50))


MASKS = {
    "none": None,
    "keys": torch.arange(200) < 150,
    "dense": torch.randn(2, 1, 300, 200, generator=torch.Generator().manual_seed(1)).bfloat16(),
    "by head": torch.randn(1, 4, 1, 200, generator=torch.Generator().manual_seed(2)).bfloat16(),
    "fp32": torch.linspace(-3, 3, 200),
    "empty rows": (torch.arange(300) % 3 > 0)[:, None],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("key_heads", "dim", "causal"), [(4, 128, False), (2, 64, False), (1, 20, True)])
def test_a_call_reads_as_its_worst_head(device, mask, key_heads, dim, causal):
    mask = None if MASKS[mask] is None else MASKS[mask].to(device)
    call = make_call(device, key_heads=key_heads, dim=dim, mask=mask, scale=0.1, causal=causal)
    result, measure = exact(call), probe.Probe(call, seed=0)
    assert measure.read(result).worst < 0.006
    result[1, 3] *= 1.2
    reading = measure.read(result)
    assert (reading.worst, reading.typical) == pytest.approx((0.2, 0.2 / 8**0.5), abs=0.004)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_gain_tells_bias_from_noise(device, dtype):
    call = make_call(device, key_heads=2, dtype=dtype)
    call = call._replace(v=call.v + 0.1)
    right, measure = exact(call), probe.Probe(call, seed=0)
    sharpening = 0.03 * (right - call.v.float().mean(2, keepdim=True).repeat_interleave(2, 1))
    noise = torch.randn(right.shape, generator=torch.Generator().manual_seed(3)).to(device) * sharpening.std()
    biased, noisy = measure.read(right + sharpening), measure.read(right + noise)
    assert biased.gain == pytest.approx(0.03, abs=0.001) and noisy.gain < 0.002
    assert biased.typical == pytest.approx(noisy.typical, rel=0.2)


def test_a_few_wrong_rows_at_one_end_are_not_averaged_away():
    call = make_call(queries=8000)
    result = exact(call)
    result[:, :, :77] *= 1.2
    reading = probe.Probe(call, seed=0).read(result)
    assert reading.typical < 0.1 < reading.worst


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_in_any_row(value):
    call = make_call()
    result = exact(call)
    result[0, 0, min(set(range(300)) - set(probe.sample_rows(300, probe.ROWS, 0))), 0] = value
    assert math.isnan(probe.Probe(call, seed=0).read(result).worst)


def test_a_head_of_zeros_has_no_error():
    call = make_call()._replace(v=torch.zeros(2, 4, 200, 64, dtype=torch.bfloat16))
    assert probe.Probe(call, seed=0).read(exact(call))[:3] == (0, 0, 0)


def test_grouped_heads_are_probed_on_the_calls_own_keys(monkeypatch):
    call, seen, sdpa = make_call(key_heads=2, mask=MASKS["dense"]), [], probe.torch_attention
    monkeypatch.setattr(probe, "torch_attention", lambda *a, **k: seen.extend(a[:3]) or sdpa(*a, **k))
    probe.Probe(call, seed=0)
    assert seen[0].shape[1] == 2 and seen[1] is call.k and seen[2] is call.v
