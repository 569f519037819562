"""Streams, threads, graphs, torch.compile and the allocator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from int8_attention import kernel
from int8_attention.kernel.calls import dense, sparse
from int8_attention.kernel.runtime import launch, plan

from .engines import Engine, gpu_engines, worst_head

NATIVE = Engine("cuda", "fast")


@gpu_engines
def test_same_input_same_bits_whatever_the_free_memory_holds(engine):
    q, k, v = engine.inputs(2, 12, 3001, 1500, 128)
    first = engine(q, k, v)
    assert first.isfinite().all()
    for fill in (0xFF, 0x00, 0x7F, 0x80):
        dirt = [torch.full((size,), fill, dtype=torch.uint8, device="cuda") for size in (2**19, 2**24, 2**25, 2**27)]
        del dirt
        assert torch.equal(engine(q, k, v), first)


@gpu_engines
@pytest.mark.parametrize("kv_heads", [2, 6])
def test_launching_heads_in_groups_changes_no_bit(engine, kv_heads, monkeypatch):
    q, k, v = engine.inputs(4, 6, 200, 300, 128, kv_heads=kv_heads)
    masks = (None, engine.noise(4, 1, 1, 300) > 0, engine.noise(4, 6, 200, 300) > 0)
    expected = [engine(q, k, v, mask) for mask in masks]
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(plan, "heads_per_launch", lambda *_: 5)
    with kernel.record_stages() as stages:
        assert all(torch.equal(engine(q, k, v, mask), out) for mask, out in zip(masks, expected, strict=True))
    assert len(stages) > 3 * len(masks)


@gpu_engines
def test_graph_replay_follows_new_inputs(engine):
    inputs, k_range = engine.inputs(1, 4, 300, 504, 128), torch.ones(1, device="cuda")
    mask = engine.noise(300, 504) > 0
    engine(*inputs, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = engine(*inputs, mask, k_range=k_range)
    for seed in (1, 2):
        for tensor, fresh in zip(inputs, engine.inputs(1, 4, 300, 504, 128, seed=seed), strict=True):
            tensor.copy_(fresh * 3**seed)
        mask.copy_(engine.noise(300, 504, seed=seed + 1) > 0)
        k_range.fill_(1 / seed)
        graph.replay()
        assert torch.equal(out, engine(*inputs, mask, k_range=1 / seed))


@pytest.mark.gpu
def test_first_use_inside_a_capture():
    inputs = NATIVE.inputs(1, 2, 100, 200, 56)  # a head dim that no other test loads
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.attention(*inputs)
    graph.replay()
    assert torch.equal(out, NATIVE.check(*inputs))


@gpu_engines
def test_side_streams_and_threads(engine):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)  # a launch on another stream would overtake the inputs
            out = engine(*engine.inputs(1, 4, 500, 700, 128, seed=seed))
            return out.cpu()

    expected = [engine(*engine.inputs(1, 4, 500, 700, 128, seed=seed)).cpu() for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(work, range(8)), expected))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current():
    NATIVE.check(*(t.to("cuda:1") for t in NATIVE.inputs(1, 2, 200, 300, 128)))
    assert torch.cuda.current_device() == 0


@gpu_engines
def test_no_call_waits_for_the_gpu(engine):
    def calls(keys):
        q, k, v = (torch.randn(1, 2, tokens, 128, dtype=torch.bfloat16, device="cuda") for tokens in (100, keys, keys))
        entries = torch.randn(100, keys, dtype=torch.bfloat16, device="cuda")
        for mask in (None, entries[0] > 0, entries):
            engine(q, k, v, mask, k_range=torch.ones(1, device="cuda"))
        engine.sparse(q, k, v, return_density=True)

    calls(200)
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls(203)
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(256, 768), torch.nn.Linear(256, 256)

    def forward(self, x, k_range):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 128)).permute(2, 0, 3, 1, 4)
        return self.out(kernel.attention(q, k, v, k_range=k_range).transpose(1, 2).flatten(2))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_compiled_block_over_20_timesteps(mode):
    torch._dynamo.reset()
    torch.manual_seed(0)
    block = Block().to("cuda", torch.bfloat16)
    compiled = torch.compile(block, fullgraph=True, mode=mode)
    for step, k_range in enumerate(torch.linspace(1, 0.3, 20, device="cuda")):
        x = 2 * NATIVE.noise(1, 300, 256, seed=step % 3).bfloat16()
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            out = compiled(x, k_range).clone()
        assert worst_head(out[None], block(x, k_range)[None]) < 0.015


def test_traces_without_a_gpu_and_a_changing_scale_needs_no_new_graphs():
    torch._dynamo.reset()
    q = torch.empty(1, 2, 30, 64, dtype=torch.float16, device="meta")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(kernel.attention, fullgraph=True, backend=counter)
    for step in range(20):
        out = compiled(q, q, q, k_range=1 - step / 40)
    assert out.transpose(1, 2).is_contiguous()
    assert counter.frame_count <= 2


def test_fake_tensors_get_the_real_layout():
    with FakeTensorMode():
        q, k = (torch.empty(2, heads, 30, 40, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
        out = kernel.attention(q, k, k, causal=True)
    assert (out.shape, out.dtype, out.stride()) == (q.shape, q.dtype, (4800, 40, 160, 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "options"),
    [
        (dense._operator, (None, False, "fast", None, None, False)),
        (dense._operator, (None, False, "fast", None, None, True)),
        (sparse._operator, (0.1, 0.5, 3, 1, False, None, "fast", None)),
    ],
    ids=["dense", "lse", "sparse"],
)
def test_the_operators_pass_opcheck(operator, options):
    arguments = (*NATIVE.inputs(2, 2, 70, 290, 128), None, *options)
    checks = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sparse_call_compiles_and_a_changing_seed_needs_no_new_graphs(device):
    torch._dynamo.reset()
    inputs = [t.to(device) for t in Engine("cpu", "fast").video(1, 2, 1500, 128)]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(kernel.sparse_attention, fullgraph=True, backend=counter)
    for seed in range(2**40, 2**40 + 12):
        out = compiled(*inputs, seed=seed)
        assert device == "meta" or torch.equal(out, kernel.sparse_attention(*inputs, seed=seed))
    assert counter.frame_count <= 2


@gpu_engines
def test_a_sparse_graph_draws_anew_for_new_inputs_whatever_the_free_memory_holds(engine):
    inputs = engine.video(2, 3, 3000, 128)
    engine.sparse(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = engine.sparse(*inputs)
    for seed, fill in enumerate((0xFF, 0x00, 0x7F)):
        for tensor, fresh in zip(inputs, engine.video(2, 3, 3000, 128, seed=seed + 5), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        dirt = [torch.full((size,), fill, dtype=torch.uint8, device="cuda") for size in (2**19, 2**23, 2**24, 2**25)]
        del dirt
        assert torch.equal(out, engine.sparse(*inputs))


@pytest.mark.gpu
def test_stages_are_recorded_only_on_request():
    inputs = NATIVE.inputs(1, 2, 100, 200, 128)
    with kernel.record_stages() as stages:
        kernel.attention(*inputs)
    kernel.attention(*inputs)
    assert [name for name, _, _ in stages] == ["statistics", "quantize", "attention"]
