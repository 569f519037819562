"""SageAttention's call forms: on the reference, and on a card beside the real package."""

import inspect
import itertools
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from int8_attention import kernel
from int8_attention.kernel import AttentionError, sageattn, sageattn_varlen
from int8_attention.kernel.calls import sage

LIMIT = 0.03
# SageAttention's own error on these inputs is about 4%.
SAGE_LIMIT = 0.06
# Each kernel's precision, and its arguments after the layout for a causal call with a scale of 0.05 and a log-sum-exp.
KERNELS = {
    "sageattn_qk_int8_pv_fp16_triton": ("accurate", ("cuda", True, None, 0.05, False, True)),
    "sageattn_qk_int8_pv_fp16_cuda": ("accurate", (True, "per_warp", 0.05, "fp16", False, False, True)),
    "sageattn_qk_int8_pv_fp8_cuda": ("fast", (True, "per_warp", 0.05, "fp32", False, False, True)),
    "sageattn_qk_int8_pv_fp8_cuda_sm90": ("fast", (True, "per_warp", 0.05, "fp32+fp32", False, True)),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(sage, "attention", kernel.reference_attention)
    return request.param


@pytest.fixture
def real():
    return pytest.importorskip("sageattention")


def noise(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def inputs(device, layout, queries=200, keys=200, kv_heads=4, dim=128):
    """K is off centre, which changes the log-sum-exp and not the result."""
    q, k, v = noise(device, (2, 4, queries, dim), *[(2, kv_heads, keys, dim)] * 2)
    return [swap(tensor, layout).contiguous() for tensor in (q, k + 1, v)]


def swap(tensor, layout):
    return tensor.transpose(1, 2) if layout == "NHD" else tensor


def exact(qkv, layout, **options):
    return swap(sdpa(*(swap(tensor, layout).double() for tensor in qkv), enable_gqa=True, **options), layout)


def distance(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def packed(device, query_counts, key_counts):
    bounds = [torch.tensor([0, *itertools.accumulate(counts)], device=device) for counts in (query_counts, key_counts)]
    qkv = noise(device, (sum(query_counts), 4, 128), *[(sum(key_counts), 2, 128)] * 2)
    return [*qkv, *(bound.int() for bound in bounds), max(query_counts), max(key_counts)]


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("keys", "causal", "scale"), [(200, True, None), (77, False, 0.05)])
def test_layout_causality_and_scale(device, layout, keys, causal, scale):
    qkv = inputs(device, layout, keys=keys, kv_heads=2)
    out = sageattn(*qkv, layout, causal, scale)
    assert distance(out, exact(qkv, layout, is_causal=causal, scale=scale)) < LIMIT
    assert out.is_contiguous() and out.dtype == torch.bfloat16


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_a_mask_has_the_same_axes_in_both_layouts(device, layout):
    qkv, mask = inputs(device, layout), noise(device, (2, 4, 200, 200))[0] > 0
    assert distance(sageattn(*qkv, tensor_layout=layout, attn_mask=mask), exact(qkv, layout, attn_mask=mask)) < LIMIT


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_halves_of_the_keys_merge_by_their_log_sum_exp(device, layout):
    q, k, v = (swap(tensor, layout) for tensor in inputs(device, layout))
    k = k + (torch.arange(200, device=device) < 100)[:, None].bfloat16() / 8
    halves = [[swap(t, layout) for t in (q, k[:, :, part], v[:, :, part])] for part in (slice(100), slice(100, None))]
    (first, first_lse), (second, second_lse) = (sageattn(*half, layout, return_lse=True) for half in halves)
    assert (first_lse.shape, first_lse.dtype) == ((2, 4, 200), torch.float32)
    share = (second_lse - first_lse).sigmoid()[..., None]
    merged = torch.lerp(swap(first, layout).float(), swap(second, layout).float(), share)
    assert distance(merged, exact((q, k, v), "HND")) < LIMIT


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernels_name_has_its_precision_and_positions(device, name):
    (precision, arguments), qkv, function = KERNELS[name], inputs(device, "NHD"), getattr(kernel, name)
    expected = sageattn(*qkv, "NHD", True, 0.05, True, precision=precision)
    torch.testing.assert_close(function(*qkv, "NHD", *arguments), expected, rtol=0, atol=0)
    mask = noise(device, (200, 200))[0] > 0
    assert distance(function(*qkv, "NHD", attn_mask=mask), exact(qkv, "NHD", attn_mask=mask)) < LIMIT


@pytest.mark.skipif(find_spec("yunchang") is None, reason="needs yunchang")
def test_yunchangs_ring_on_two_processes(tmp_path):
    script = Path(__file__).with_name("yunchang_rank.py")
    processes = [subprocess.Popen([sys.executable, script, rank, tmp_path]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in "01":
        distances = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(distances) == 10 and all(0 < each < LIMIT for each in distances.values()), distances
        assert distances["SAGE_FP16"] < distances["SAGE_FP8"]


def test_keywords_that_change_nothing_are_accepted_and_a_scale_is_honoured(device):
    qkv = inputs(device, "HND")
    tuning = {"qk_quant_gran": "per_warp", "pv_accum_dtype": "fp32+fp16", "smooth_k": False, "smooth_v": True}
    neutral = {"attn_mask": None, "dropout_p": 0.0, "window_size": (-1, -1), "return_softmax": False}
    assert torch.equal(sageattn(*qkv, **tuning, **neutral), sageattn(*qkv))
    assert torch.equal(sageattn(*qkv, scale=0.05), sageattn(*qkv, sm_scale=0.05))
    assert distance(sageattn(*qkv, precision="accurate"), sageattn(*qkv)) > 0


@pytest.mark.parametrize(
    "keywords",
    [
        {"dropout_p": 0.1},
        {"window_size": (64, 64)},
        {"causal": True},
        {"return_softmax": True},
        {"alibi_slopes": torch.ones(4)},
        {"sinks": 1},
        {"sm_scale": 0.1, "scale": 0.2},
        {"tensor_layout": "nhd"},
        {"tensor_layout": torch.ones(8, 8)},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_what_would_change_the_result_is_refused_by_name(keywords):
    with pytest.raises(AttentionError) as refusal:
        sageattn(*inputs("cpu", "HND", keys=77), **keywords)
    assert refusal.value.argument == list(keywords)[-1]


@pytest.mark.parametrize(
    ("query_counts", "key_counts", "causal"),
    [([300], [77], False), ([64, 64, 130, 0, 5], [64, 64, 130, 0, 5], True), ([100, 100, 7], [30, 200, 1], False)],
)
def test_packed_sequences_see_only_themselves(device, query_counts, key_counts, causal):
    q, k, v, *lengths = packed(device, query_counts, key_counts)
    out = sageattn_varlen(q, k, v, *lengths, causal, 0.07)
    assert out.is_contiguous() and out.shape == q.shape
    for got, *qkv in zip(
        *(t.split(query_counts) for t in (out, q)), *(t.split(key_counts) for t in (k, v)), strict=True
    ):
        if len(got):
            assert distance(got[None], exact([t[None] for t in qkv], "NHD", is_causal=causal, scale=0.07)) < LIMIT


def test_rows_outside_the_sequences_or_without_keys_are_zero(device):
    q, k, v, *_ = packed(device, [100], [100])
    out = sageattn_varlen(q, k, v, torch.tensor([10, 50, 90]), torch.tensor([0, 100, 100]), 40, 100)
    assert out.flatten(1).any(1).tolist() == [10 <= row < 50 for row in range(100)]


@pytest.mark.parametrize(
    "change",
    [
        {"cu_seqlens_q": torch.tensor([0, 60, 50])},
        {"cu_seqlens_q": torch.tensor([0, 50, 101])},
        {"cu_seqlens_q": [0, 50, 100]},
        {"cu_seqlens_k": torch.tensor([0, 100])},
        {"max_seqlen_k": 49},
        {"attn_mask": torch.ones(100, 100)},
        {"return_lse": True},
        {"q": torch.ones(1, 100, 4, 128)},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_bad_packed_call_is_refused_by_name(change):
    arguments = inspect.signature(sageattn_varlen).bind(*packed("cpu", [50, 50], [50, 50])).arguments
    with pytest.raises(AttentionError) as refusal:
        sageattn_varlen(**arguments | change)
    assert [refusal.value.argument] == list(change)


def test_packed_calls_compile_whole_and_follow_new_lengths(device):
    compiled = torch.compile(sageattn_varlen, fullgraph=True, backend="aot_eager")
    for counts in ([30, 70], [70, 30]):
        arguments = packed(device, counts, counts)
        assert torch.equal(compiled(*arguments), sageattn_varlen(*arguments))


def test_the_module_name_is_left_to_sageattention():
    assert getattr(sys.modules.get("sageattention"), "sageattn", None) is not sageattn


@pytest.mark.gpu
def test_it_compiles_whole():
    qkv, compiled = inputs("cuda", "HND"), torch.compile(sageattn, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*qkv, return_lse=True), sageattn(*qkv, return_lse=True), rtol=0, atol=0)


@pytest.mark.gpu
class TestBesideSageAttention:
    @pytest.mark.parametrize("name", ["sageattn", "sageattn_varlen", *KERNELS])
    def test_positions_and_defaults(self, real, name):
        def positional(module):
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            return [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        assert positional(kernel) == positional(real)

    @pytest.mark.parametrize("layout", ["HND", "NHD"])
    @pytest.mark.parametrize(("keys", "causal", "scale"), [(512, True, None), (300, False, 0.05)])
    def test_result_strides_and_log_sum_exp(self, real, layout, keys, causal, scale):
        arguments = (*inputs("cuda", layout, 512, keys, kv_heads=2), layout, causal, scale, True)
        (out, lse), (theirs, their_lse) = sageattn(*arguments), real.sageattn(*arguments)
        assert distance(out, theirs) < SAGE_LIMIT
        assert (out.stride(), out.dtype) == (theirs.stride(), theirs.dtype)
        torch.testing.assert_close(lse, their_lse, atol=0.1, rtol=0)

    def test_a_mask(self, real):
        # Of SageAttention's kernels only this one reads the mask: `sageattn` drops it.
        qkv, mask = inputs("cuda", "NHD", 256, 256), noise("cuda", (2, 1, 256, 256))[0] > 0
        theirs = real.sageattn_qk_int8_pv_fp16_triton(*qkv, tensor_layout="NHD", attn_mask=mask)
        assert distance(sageattn(*qkv, tensor_layout="NHD", attn_mask=mask), theirs) < SAGE_LIMIT

    def test_packed_sequences(self, real):
        arguments = packed("cuda", [256, 256, 130], [128, 128, 300])
        out, theirs = sageattn_varlen(*arguments), real.sageattn_varlen(*arguments)
        assert distance(out, theirs) < SAGE_LIMIT and out.stride() == theirs.stride()
