"""The recorder against a simulated device, whose time moves only when a test says so."""

import random
import statistics
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from int8_attention.nodes.timing import attention, recorder
from int8_attention.nodes.timing.clock import CudaClock
from int8_attention.nodes.timing.statistics import step_statistics


class Device:
    """A clock as costly as CUDA's. Its marks are complete only once waited for, unless it `keeps_up`."""

    name = "simulated"
    device = torch.device("cpu")
    interval_cost = CudaClock.interval_cost

    def __init__(self):
        self.ms = 0.0
        self.marks = self.done = self.waits = 0
        self.keeps_up = True

    def work(self, ms):
        self.ms += ms

    def mark(self):
        self.marks += 1
        return Event(self, self.marks, self.ms)

    def can_mark(self):
        return True

    def peak_memory(self):
        return None


class Event:
    def __init__(self, device, number, ms):
        self.device, self.number, self.ms = device, number, ms

    def query(self):
        return self.device.keeps_up or self.number <= self.device.done

    def synchronize(self):
        self.device.waits += 1
        self.device.done = max(self.device.done, self.number)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "CUDA refuses to time an unfinished event"
        return end.ms - self.ms


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(recorder, "perf_counter", lambda: device.ms / 1000)
    return device


def sample(device, steps, calls=(), other_ms=10, stages=False, updates=None):
    """A first-order run. `calls` has the shape and milliseconds of each attention call of a step."""
    run = recorder.Recorder(device, stages, (updates if updates is not None else []).append)
    for _ in range(steps):
        run.timeline.begin_evaluation()
        for shape, ms in calls:
            run.attention.call((torch.Size(str(shape).encode()),) * 2, device.work, (ms,), {})
        device.work(other_ms)
        run.step(lambda: device.work(7))
    return run.finish()


def test_statistics_leave_out_warm_up():
    steady = [10, 12, 11, 30, 13]
    assert step_statistics([500, *steady]) == pytest.approx(
        {
            "warmup_ms": 500,
            "median_ms": 12,
            "mean_ms": 15.2,
            "p95_ms": 26.6,
            "std_ms": statistics.stdev(steady),
            "steps_per_second": 1000 / 15.2,
            "total_ms": 576,
        }
    )


def test_a_single_step_is_its_own_median(device):
    figures = sample(device, 1, [("a", 30)])
    assert figures["statistics"]["median_ms"] == 40
    assert figures["attention"]["share"] == 0.75


def test_a_run_without_steps_has_no_figures(device):
    figures = sample(device, 0)
    assert (figures["step_ms"], figures["statistics"], figures["attention"]) == ([], None, None)


def test_a_sampler_that_never_calls_back_counts_as_one_step(device):
    run = recorder.Recorder(device, False, print)
    for _ in range(3):
        run.timeline.begin_evaluation()
        device.work(5)
    assert run.finish()["step_ms"] == [15]


def test_short_steps_never_wait_for_the_device(device):
    device.keeps_up = False
    updates = []
    assert sample(device, 20, [("a", 90)], updates=updates)["step_ms"] == [100] * 20
    assert device.waits == 1  # at the end
    assert updates and not any(updates)


def test_long_steps_reach_the_chart_at_once(device):
    device.keeps_up = False
    updates = []
    sample(device, 3, other_ms=5000, updates=updates)
    assert updates == [[5000], [5000] * 2, [5000] * 3]


UNET = [("large", 1.0), ("cross", 0.05)] * 5 + [("middle", 0.15), ("cross", 0.05)] * 5 + [("small", 0.03)] * 12


@pytest.mark.parametrize(
    ("calls", "other_ms"), [(UNET, 10), (UNET * 4, 40), ([("joint", 2.0)] * 57, 200)], ids=["sd15", "sdxl", "flux"]
)
def test_few_calls_are_timed_and_the_share_is_still_right(device, calls, other_ms):
    noise = random.Random(1)
    calls = [(shape, ms * noise.uniform(0.9, 1.1)) for shape, ms in calls]
    figures = sample(device, 20, calls, other_ms)
    attention_ms = sum(ms for _, ms in calls)
    assert figures["attention"]["ms_per_step"] == pytest.approx(attention_ms, rel=0.03)
    assert figures["attention"]["calls"] == 19 * len(calls)
    cost_ms = device.marks / 2 * device.interval_cost * 1000
    assert cost_ms < 0.008 * sum(figures["step_ms"])


def test_stages_are_weighted_like_their_calls(device, monkeypatch):
    @contextmanager
    def record_stages():
        start = device.ms
        edges = [Event(device, 0, start + ms) for ms in (0, 0.1, 0.2, 0.3, 1.0)]
        yield list(zip(("statistics", "quantize", "draw", "attention"), edges, edges[1:], strict=False))

    monkeypatch.setattr(attention, "record_stages", record_stages)
    figures = sample(device, 10, [("a", 1.0)] * 20, stages=True)["attention"]
    assert figures["timed_calls"] < figures["calls"]
    assert (figures["quantization_ms_per_step"], figures["kernel_ms_per_step"]) == pytest.approx((6, 14))


def test_calls_on_another_device_are_run_but_not_timed(device):
    sampler = attention.AttentionSampler(device, False)
    other = torch.empty(1, device="meta")
    assert sampler.call(sampler.shape_of(other, other), abs, (-3,), {}) == 3
    assert sampler.cut() == []


def test_peak_memory_is_left_out_when_torch_does_not_see_all_of_it(monkeypatch):
    clock = CudaClock.__new__(CudaClock)
    clock.device = None
    host = SimpleNamespace(MALLOC_GRAPH_USED=False)
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", host)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 7)
    assert clock.peak_memory() == 7
    host.MALLOC_GRAPH_USED = True
    assert clock.peak_memory() is None
