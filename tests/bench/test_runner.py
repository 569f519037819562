"""The benchmark's core on the CPU, with the reference for our kernel and small stand-ins for the peers."""

import types

import pytest
import torch

from int8_attention import kernel
from int8_attention.bench import peers, runner
from int8_attention.bench.contenders import Contender, Unsupported, variants
from int8_attention.bench.problem import Problem
from int8_attention.bench.results import Results, passed
from int8_attention.bench.runner import MIN_ROUNDS, Benchmark
from int8_attention.bench.shapes import select

CPU = torch.device("cpu")
exact = peers.SDPA.attention


@pytest.fixture(autouse=True)
def one_call_a_round(monkeypatch):
    monkeypatch.setattr("int8_attention.bench.trial.MAX_CALLS_PER_ROUND", 1)


def run(others=(), shapes=("1x3x300x32",), ours=kernel, progress=lambda *_: None, **settings):
    results = Results({"card": "none"}, "sdpa")
    benchmark = Benchmark(CPU, variants(ours, ["fast"]), [peers.SDPA, *others], select(shapes), ["bf16"], **settings)
    assert list(benchmark.run(results, progress)) == results.rows
    return results


def cell_of(attention, kind="dense"):
    """The peer's cell, after a check that its neighbours were still timed."""
    *neighbours, cell = run([Contender("peer", kind, attention)], rounds=2).rows[0].cells
    assert [len(neighbour.timing.samples_ms) for neighbour in neighbours] == [2, 2]
    return cell


def raising(error):
    def attention(*_, **__):
        raise error

    return attention


@pytest.mark.parametrize("shape", ["1x3x300x32", "2x2x300x77x40", "1x2x300x64-causal", "1x1x1x32"])
def test_right_results_pass(shape):
    ours, sdpa = run(shapes=[shape], rounds=1).rows[0].cells
    assert (ours.status, sdpa.status) == ("PASS", "PASS")
    assert sdpa.errors.relative_l2 < 0.005


def test_gain_tells_bias_from_noise_of_the_same_size():
    problem = Problem(select(["1x2x200x64"])[0], "fp16", CPU)
    bias = 0.03 * (problem.exact - problem.v.float().mean(2, keepdim=True))
    noise = bias.std() * torch.randn(bias.shape, generator=torch.Generator().manual_seed(1))
    biased, noisy = problem.errors(problem.exact + bias), problem.errors(problem.exact + noise)
    assert noisy.relative_l2 == pytest.approx(biased.relative_l2, rel=0.05)
    assert biased.gain == pytest.approx(0.03, rel=0.01) and noisy.gain < 0.001


def test_error_figures_of_a_known_difference():
    problem = Problem(select(["1x2x100x32"])[0], "fp16", CPU)
    output = problem.exact.clone()
    output[:, 1] *= 1.5
    errors, off = problem.errors(output), problem.exact[:, 1].abs() / 2
    assert errors.worst_head_l2 == pytest.approx(0.5)
    assert errors.relative_l2 == pytest.approx(float(off.norm() / problem.exact.norm()), rel=1e-4)
    assert errors.max_abs == pytest.approx(float(off.max()))
    assert errors.mean_abs == pytest.approx(float(off.mean()) / 2, rel=1e-4)
    assert errors.p99_abs == pytest.approx(float(off.quantile(0.98)), rel=0.01)
    assert 0.97 < errors.cosine < 0.99


def test_inputs_are_views_of_token_major_memory():
    q = Problem(select(["2x3x10x8"])[0], "bf16", CPU).q
    assert (q.shape, q.stride()) == ((2, 3, 10, 8), (240, 8, 24, 1))


@pytest.mark.parametrize(
    "damage",
    [
        lambda output: output[:, 1].mul_(1.13),  # within the limit on average over the heads
        lambda output: output[:, :, -6:].zero_(),
        lambda output: output[0, 0, 150, 0].fill_(torch.nan),
    ],
)
def test_a_wrong_result_fails_and_gets_no_speed(damage):
    def attention(*call):
        output = exact(*call)
        damage(output)
        return output

    cell = cell_of(attention)
    assert (cell.status, cell.timing) == ("FAIL", None)


def test_an_approximate_kernel_is_timed_beside_its_error_and_never_ranked():
    row = run([Contender("sparse", "approximate", lambda q, k, v, causal: v)], rounds=1).rows[0]
    assert row.cells[2].status == "APPROX"
    assert row.cells[2].timing and row.cells[2].errors.relative_l2 > 1
    assert row.fastest_peer()[0] == "sdpa"


@pytest.mark.parametrize(
    ("attention", "status", "detail"),
    [
        (raising(AssertionError()), "ERROR", "AssertionError"),
        (raising(RuntimeError("no kernel\nmore text")), "ERROR", "no kernel"),
        (raising(torch.OutOfMemoryError("...")), "OOM", "out of memory"),
        (raising(Unsupported("not this shape")), "SKIP", "not this shape"),
        (lambda q, k, v, causal: q[:, :1], "ERROR", "the result has shape (1, 1, 300, 32), not (1, 3, 300, 32)"),
    ],
)
def test_a_failing_peer_costs_one_cell(attention, status, detail):
    cell = cell_of(attention)
    assert (cell.status, cell.detail, cell.timing) == (status, detail, None)


def test_a_peer_that_fails_while_it_is_timed_keeps_no_speed():
    calls = iter([exact, exact, exact, raising(RuntimeError("late"))])
    cell = cell_of(lambda *call: next(calls)(*call))
    assert (cell.status, cell.timing) == ("ERROR", None)


@pytest.mark.parametrize(
    "reference", [lambda q, *_, **__: q, raising(RuntimeError()), raising(torch.OutOfMemoryError())]
)
def test_only_our_own_failure_fails_the_run(reference):
    broken = types.SimpleNamespace(PRECISIONS=kernel.PRECISIONS, TARGETS=(), reference_attention=reference)
    assert not passed(run(ours=broken, rounds=1).rows)
    assert passed(run([Contender("peer", "dense", raising(RuntimeError()))], rounds=1).rows)


def test_rounds_are_interleaved_in_changing_order():
    calls = []

    def logged(name):
        return Contender(name, "dense", lambda *call: calls.append(name) or exact(*call))

    run([logged("a"), logged("b")], rounds=8)
    rounds = {"".join(calls[start : start + 2]) for start in range(4, 20, 2)}
    assert (len(calls), rounds) == (20, {"ab", "ba"})


def test_a_spent_budget_cuts_set_up_then_rounds_then_shapes(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(runner, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    results = run([Contender("slow", "dense", exact, setup_seconds=20)], ["1x1x64x32", "1x1x96x32"], seconds=4)
    ours, _, slow = results.rows[0].cells
    assert len(ours.timing.samples_ms) == MIN_ROUNDS
    assert (slow.status, slow.detail) == ("SKIP", "the time budget does not cover its set-up")
    assert results.notes == ["1x1x96x32 bf16 was not run: the time budget was spent."]


def test_inputs_that_do_not_fit_cost_one_row():
    results = run(shapes=["999999999x999999999x999999999x128", "1x1x64x32"], rounds=1)
    assert [row.shape.name for row in results.rows] == ["1x1x64x32"]
    assert "999999999x128 bf16 was not run" in results.notes[0]


def test_progress_rises_to_one():
    shares = []
    run(shapes=["1x1x64x32", "1x1x96x32"], progress=lambda share, _: shares.append(share), rounds=2)
    assert shares == sorted(shares) and shares[-1] == 1 and len(set(shares)) > 6


def test_variants_pass_their_precision_and_target_on():
    seen = []
    spy = types.SimpleNamespace(**vars(kernel) | {"attention": lambda *_, **options: seen.append(options)})
    (variant,) = variants(spy, ["accurate@sm_89", "accurate@sm_89"])
    variant.fused(None, None, None, True)
    assert (variant.name, seen) == (
        "int8-accurate@sm_89",
        [{"causal": True, "precision": "accurate", "target": "sm_89"}],
    )
