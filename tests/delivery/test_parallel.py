"""Diffusers' context parallelism on two real processes, against one process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from int8_attention.kernel import diffusers as int8

dispatch = pytest.importorskip("diffusers.models.attention_dispatch")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(device, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("parallel_rank.py")
    processes = [subprocess.Popen([sys.executable, script, rank, folder, device]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize(
    ("case", "calls", "declined"),
    [
        ("ulysses", 4, []),
        ("ulysses on the default backend", 4, []),
        ("ulysses with a padding mask", 4, []),
        ("ring", 6, []),  # each self-attention is two calls
        ("ring_anything", 6, []),
        ("ring without enable", 8, []),
        ("ring with an exact block", 4, ["listed in exact_blocks"]),
    ],
)
def test_two_ranks_are_as_close_to_stock_as_one(ranks, device, case, calls, declined):
    if device == "cuda" and case == "ring_anything":
        pytest.skip("it is run on the CPU only")
    if device == "cuda" and case == "ring without enable":
        calls, declined = 0, ["float32 needs the guard, and max_error is 0"]
    for result in (rank[case] for rank in ranks):
        assert (result["calls"], result["declined"]) == (calls, declined)
        assert max(result["from_stock"], result["from_single"]) < 2 * result["single_from_stock"] + 2e-6 < 0.002


def test_a_ring_refuses_a_mask_that_diffusers_would_misapply(ranks):
    assert all("Use ulysses_degree" in rank["ring with a padding mask"]["refused"] for rank in ranks)


@pytest.mark.parametrize(("dtype", "min_tokens"), [(torch.bfloat16, 1), (torch.bfloat16, 999), (torch.float32, 999)])
def test_the_backend_gives_the_log_sum_exp_of_calls_that_it_runs_or_declines(device, dtype, min_tokens):
    patch = int8.register_backend(min_tokens=min_tokens, engine="reference" if device == "cpu" else "auto")
    q, k, v = torch.randn(3, 2, 100, 3, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype) + 0.5
    out, lse = dispatch.dispatch_attention_fn(q, k, v, backend="int8", attention_kwargs={"return_lse": True})
    logits = torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) / 8
    torch.testing.assert_close(lse, logits.logsumexp(3), atol=0.06, rtol=0)
    exact = torch.einsum("bqhk,bkhd->bqhd", logits.softmax(3), v.float())
    assert (out - exact).norm() < 0.03 * exact.norm() and patch.int8_calls == (min_tokens == 1)
