"""The command's GPU branches, on a stand-in card whose clock moves only by what each kernel is said to cost."""

import contextlib
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode

from int8_attention import kernel
from int8_attention.bench import command, output, peers
from int8_attention.bench.cli import main
from int8_attention.bench.contenders import Contender

LAUNCHES = (("quantize", 1.0), ("attention", 3.0), ("quantize", 1.0), ("attention", 3.0))
exact = peers.SDPA.attention


class Card(TorchFunctionMode):
    """Also stands in for the kernel package."""

    PRECISIONS, TARGETS, KernelUnavailable = kernel.PRECISIONS, kernel.TARGETS, kernel.KernelUnavailable

    def __init__(self, cache):
        super().__init__()
        self.now, self.cache, self.stages, self.broken = 0.0, cache, [], False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def here(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value

        return func(*map(here, args), **{name: here(value) for name, value in (kwargs or {}).items()})

    def event(self, **_):
        event = types.SimpleNamespace(at=self.now, synchronize=self.synchronize)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: end.at - event.at
        return event

    def synchronize(self):
        if self.broken:
            raise RuntimeError("an illegal memory access")

    def costing(self, milliseconds):
        def attention(q, k, v, causal, **_):
            self.now += milliseconds
            return exact(q, k, v, causal)

        return attention

    def attention(self, q, k, v, causal, precision, target):
        (self.cache / f"{precision}-{target}").touch()
        for name, milliseconds in LAUNCHES:
            start = self.event()
            self.now += milliseconds
            self.stages.append((name, start, self.event()))
        return exact(q, k, v, causal)

    def reference_attention(self, *call, **options):
        return self.costing(500)(*call, **options)

    @contextlib.contextmanager
    def record_stages(self):
        self.stages = []
        yield self.stages

    def cache_directory(self):
        return self.cache

    def kernel_name(self, device, target=None, head_dim=128):
        return target or "native"

    def environment(self):
        return {"driver": "1.0"}


@pytest.fixture
def card(tmp_path_factory, monkeypatch):
    card = Card(tmp_path_factory.mktemp("cache"))
    properties = types.SimpleNamespace(name="Stand-in", major=8, minor=9, total_memory=2**33)
    cuda = types.SimpleNamespace(
        Event=card.event,
        synchronize=card.synchronize,
        is_available=lambda: True,
        device_count=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        get_device_properties=lambda device: properties,
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda: None,
        memory_allocated=lambda: 1000,
        max_memory_allocated=lambda: 5000,
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "Generator", lambda device=None, make=torch.Generator: make())
    monkeypatch.setattr(command, "load_kernel", lambda *_: card)
    monkeypatch.setattr(peers, "SDPA", Contender("sdpa", "dense", card.costing(16)))
    with card:
        yield card


def test_every_figure_reaches_the_results(card, tmp_path, capsys):
    for variants in (["fast"], ["fast", "fast@sm_89"]):
        assert main(["benchmark", "1x2x64x32", "--variants", *variants, "--peers", "--output", str(tmp_path)]) == 0
    results = output.read(tmp_path / "results.json")
    ours, sdpa = results.rows[0].cells
    assert (ours.timing.samples_ms, sdpa.timing.p50_ms, ours.peak_bytes) == ([8.0] * 20, 16, 4000)
    assert (ours.stages_ms, ours.unfused_ms) == ({"quantize": 2, "attention": 6}, 500)
    firsts = [(call.path, call.cold) for call in results.first_calls]
    assert firsts == [("native", True), ("native", False), ("sm_89", True)]
    printed = capsys.readouterr().out
    assert "Stand-in, sm_89, 8 GiB | driver 1.0" in printed and "2.00x" in printed


def test_a_peer_that_breaks_cuda_is_named_and_earlier_rows_are_kept(card, tmp_path, monkeypatch, capsys):
    def attention(q, k, v, causal):
        card.broken = q.shape[2] == 96
        card.synchronize()
        return card.costing(30)(q, k, v, causal)

    monkeypatch.setitem(peers.PEERS, "sage", lambda name: Contender(name, "dense", attention))
    assert main(["benchmark", "1x2x64x32", "1x2x96x32", "--peers", "sage", "--output", str(tmp_path)]) == 1
    assert "sage crashed the GPU on 1x2x96x32: an illegal memory access" in capsys.readouterr().out
    assert len(output.read(tmp_path / "results.json").rows) == 1


def test_a_gpu_that_is_not_there_is_refused(card, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["benchmark", "--device", "1"])
    assert "numbered 0 to 0" in capsys.readouterr().err
