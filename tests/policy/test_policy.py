import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from int8_attention import kernel
from int8_attention.kernel.policy import Call, Declined, Detour, Policy, Route, Settings, Site, Tally, engine, rules
from int8_attention.kernel.policy.effects import Asked, effects
from int8_attention.kernel.policy.report import count_line
from int8_attention.kernel.policy.takeover import SdpaTakeover

SLOWER = "stock attention is faster at this size"
KEY_MASK = torch.ones(1, 40, dtype=torch.bool)
LAST_STEP = Site(0, span=(0.95, 1))  # where a tolerance of one's own applies in full


def make_call(keys=40, dim=32, dtype=torch.bfloat16, device="cpu", **more):
    generator = torch.Generator().manual_seed(0)
    tensors = (torch.randn(1, 2, tokens, dim, generator=generator).to(device, dtype) for tokens in (24, keys, keys))
    return Call(*tensors, **more)


def policy(steps=4, **settings):
    return Policy(Settings(**settings), steps)


class Takeover(SdpaTakeover):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def take(self, call):
        return None if isinstance(call, str) else self.run.attend(Site(), call)


def error_of(result, call):
    exact = kernel.exact_attention(*call[:4])
    return float((result - exact).norm() / exact.norm())


def draw_with(monkeypatch, errors_at, density):
    """Has the sparse kernel's two heads miss by `errors_at(tolerance)`."""

    def sparse_attention(q, k, v, mask, tolerance, **keywords):
        factors = 1 + torch.tensor(errors_at(tolerance))[:, None, None]
        return factors * kernel.exact_attention(q, k, v, mask), torch.full(q.shape[:2], density)

    monkeypatch.setattr(engine, "sparse_attention", sparse_attention)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """A pretended card, where the kernel wins on more than 32 keys. `spoil(result, keywords)` damages its results."""

    class Card:
        def __init__(self):
            self.runs, self.spoil = [], lambda result, keywords: None

        def attention(self, *args, **keywords):
            self.runs.append(keywords)
            result = kernel.reference_attention(*args, **keywords)
            self.spoil(result, keywords)
            return result

    def is_faster(device, batch, heads, queries, keys, head_dim, precision, dense_mask, masked, backends, **_):
        against_flash = backends and not masked
        return keys > (8 if against_flash else 32 if precision == "fast" else 36) and not dense_mask

    def kernel_name(device, head_dim):
        if device.type == "meta":
            raise kernel.KernelUnavailable("compute capability 6.1 is too old")
        return "sm_89 mma.sync"

    pretended = Card()
    monkeypatch.setattr(engine, "attention", pretended.attention)
    monkeypatch.setattr(engine, "is_faster", is_faster)
    monkeypatch.setattr(engine, "is_sparse_faster", lambda device, batch, heads, queries, keys, head_dim: keys > 100)
    monkeypatch.setattr(engine, "kernel_name", kernel_name)
    return pretended


@pytest.mark.parametrize(
    ("settings", "site", "call", "expected"),
    [
        ({}, {}, {}, Route("fast")),
        ({"precision": "accurate"}, {"k_range": 0.9}, {}, Route("accurate", 0.9)),
        ({}, {"least": "accurate"}, {}, Route("accurate", detour=Detour.PROFILE)),
        ({}, {"least": "accurate"}, {"keys": 34}, Declined("raised by the profile", exact=True)),
        ({}, {"least": "stock"}, {"keys": 8}, Declined("over the profile's error budget", exact=True)),
        ({"exact_blocks": {3}}, {"block": 3}, {"keys": 8}, Declined("listed in exact_blocks", exact=True)),
        ({"exact_blocks": {3}}, {"block": 3}, {"device": "meta"}, Declined("compute capability 6.1 is too old")),
        ({}, {"in_window": False}, {}, Declined("outside start_percent to end_percent")),
        ({}, {}, {"keys": 32}, Declined(SLOWER)),
        ({}, {}, {"mask": torch.ones(24, 40, dtype=torch.bool)}, Declined(SLOWER)),
        ({"min_tokens": 1}, {}, {"keys": 8}, Route("fast")),
        ({"min_tokens": 25}, {}, {}, Declined("shorter than min_tokens")),
        ({"stock_backends": ("flash",)}, {}, {"keys": 16}, Route("fast")),
        ({"stock_backends": ("flash",)}, {}, {"keys": 16, "mask": KEY_MASK[:, :16]}, Declined(SLOWER)),
        ({}, {}, {"dim": 384}, Declined("head dim over 256")),
        ({}, {}, {"keys": 0}, Declined("empty call")),
        ({}, {}, {"mask": torch.zeros(1, 40, requires_grad=True)}, Declined("needs gradients or dropout")),
        ({}, {}, {"dtype": torch.float64}, Declined("the model runs in float64")),
        ({}, {}, {"dtype": torch.float32}, Route("fast")),
        ({"max_error": 0}, {}, {"dtype": torch.float32}, Declined("float32 needs the guard, and max_error is 0")),
        ({}, {}, {"wants_exact": True}, Declined("the model asks for exact attention")),
        ({}, {}, {"wants_exact": True, "mask": KEY_MASK}, Route("fast")),
        ({"max_error": 0}, {}, {"wants_exact": True, "mask": KEY_MASK}, Declined("the model asks for exact attention")),
        ({}, {}, {"wants_float32": True, "mask": KEY_MASK}, Declined("the model asks for exact attention")),
        ({"include_exact_calls": True}, {}, {"wants_exact": True, "wants_float32": True}, Route("fast")),
    ],
)
def test_a_call_and_its_site_give_a_route_or_a_reason(card, settings, site, call, expected):
    assert policy(**settings).choose(Site(**site), make_call(**call)) == expected and not card.runs


@pytest.mark.parametrize(
    ("site", "call", "expected"),
    [
        ({}, {}, ("sparse fast", None)),
        ({}, {"mask": torch.ones(1, 128, dtype=torch.bool)}, ("sparse fast", None)),
        ({"dense": Detour.WARM_UP}, {}, ("accurate", Detour.WARM_UP)),
        ({"dense": Detour.LAST_STEPS}, {}, ("fast", Detour.LAST_STEPS)),
        ({"block": 7}, {}, ("fast", Detour.DENSE_BLOCK)),
        ({"least": "accurate"}, {}, ("accurate", Detour.PROFILE)),
        ({}, {"keys": 64}, ("fast", Detour.SHORT)),
        ({"dense": Detour.WARM_UP}, {"keys": 64}, ("fast", Detour.SHORT)),
        ({}, {"causal": True}, ("fast", Detour.DENSE_ONLY)),
        ({}, {"mask": torch.ones(24, 128, dtype=torch.bool)}, ("fast", Detour.DENSE_ONLY)),
        ({}, {"lse_out": torch.empty(1, 2, 24)}, ("fast", Detour.DENSE_ONLY)),
    ],
)
def test_a_call_is_sparse_only_where_it_can_be_and_gains(site, call, expected):
    run = policy(tolerance=0.03, min_tokens=1, dense_blocks={7})
    route = run.choose(Site(**site), make_call(**{"keys": 128, **call}))
    assert (route.name, route.detour) == expected


@pytest.mark.parametrize(
    ("settings", "errors", "density", "ends_at"),
    [
        *(({"tolerance": t}, (1.5 * t, t), 0.3, t) for t in (*kernel.TOLERANCES.values(), 0.03, 0.14, 0.3)),
        ({"tolerance": 0.005}, (0.06, 0.02), 0.9, 0.005),  # quantization's error, which no tolerance lowers
        ({"tolerance": 0.14}, (0.35, 0.02), 0.3, 0),  # one head is off
        ({"tolerance": 0.03}, (0.13, 0.02), 0.3, 0),
        ({"tolerance": 0.03}, (0.09, 0.09), 0.3, 0),  # every head is
        ({"tolerance": 0.14}, (0.12, 0.02), 1.0, 0),  # nothing was skipped
        ({"tolerance": 0.14, "max_error": 0.05}, (0.07, 0.02), 0.3, 0),
    ],
    ids=str,
)
def test_the_guard_allows_a_sparse_call_its_tolerance_and_no_more(monkeypatch, settings, errors, density, ends_at):
    run, call = policy(min_tokens=1, **settings), make_call(keys=128)
    draw_with(monkeypatch, lambda tolerance: errors, density)
    run.attend(LAST_STEP, call)
    assert run.choose(LAST_STEP, call).tolerance == pytest.approx(ends_at)


def test_a_tightened_layer_is_held_to_the_users_tolerance(monkeypatch):
    run, call = policy(min_tokens=1, tolerance=0.1), make_call(keys=128)
    draw_with(monkeypatch, lambda tolerance: (3 * tolerance,) * 2, 0.3)
    assert error_of(run.attend(LAST_STEP, call), call) == pytest.approx(0.15, abs=0.005)
    assert run.choose(LAST_STEP, call).tolerance == pytest.approx(0.05)


def test_a_buffer_gets_the_log_sum_exp():
    call = make_call(lse_out=torch.zeros(1, 2, 24))
    assert error_of(policy().attend(Site(), call), call) < 0.03
    logits = call.q.float() @ call.k.float().mT / 32**0.5
    assert torch.allclose(call.lse_out, logits.logsumexp(3), atol=0.03)


@pytest.mark.parametrize(
    ("steps", "probed"), [(1, [0]), (4, [0]), (5, [0, 4]), (12, [0, 6]), (20, [0, 10]), (40, [0, 10, 20, 30])]
)
def test_every_call_of_a_due_step_is_measured(steps, probed):
    run, call, seen = policy(steps), make_call(), []
    for step in range(steps):
        for _ in range(2):
            run.attend(Site(0, step), call)
            seen += [step] * (run.tally.findings()["probes"] - len(seen))
    assert seen == sorted(2 * probed)


def test_checks_keep_their_distance_from_a_late_first_one_whatever_the_length_and_tolerance(monkeypatch):
    run, probed = policy(8, tolerance="balanced", min_tokens=1), []
    draw_with(monkeypatch, lambda tolerance: (0, 0), 0.3)
    for step in range(3, 8):
        run.attend(Site(0, step, span=(step / 8, (step + 1) / 8)), make_call(keys=128 + step))
        probed += [step] * (run.tally.findings()["probes"] - len(probed))
    assert probed == [3, 7]


def test_a_scale_is_measured_unless_it_lies_between_two_that_passed():
    run, probes = policy(20), []
    for step, k_range in enumerate((1.0, 0.8, 0.9, 0.7)):
        run.attend(Site(0, step, k_range=k_range), make_call())
        probes.append(run.tally.findings()["probes"])
    assert probes == [1, 2, 2, 3]


@pytest.mark.parametrize("factor", [1.2, math.nan, math.inf])
def test_a_rejected_result_is_computed_again_and_only_its_layer_moves(card, factor):
    run, call = policy(), make_call()
    card.spoil = lambda result, keywords: keywords["precision"] == "fast" and result[:, 1].mul_(factor)
    assert error_of(run.attend(Site(5), call), call) < 0.02
    assert [run.choose(Site(block, 1), call).precision for block in (4, 5)] == ["fast", "accurate"]
    assert run.choose(Site(5, 1), make_call(keys=48, mask=KEY_MASK[:, :1])).precision == "accurate"
    assert run.choose(Site(5, 1, layer=("cross", 0)), call).precision == "fast"
    (move,) = json.loads(json.dumps(run.tally.findings(), allow_nan=False))["demoted"]
    assert move == {
        "block": 5,
        "to": "accurate",
        "step": 1,
        "error": pytest.approx(0.2, abs=0.02) if factor < 2 else None,
    }


def test_the_last_rung_is_pytorchs_attention_and_the_kernel_is_not_tried_again(card):
    run = policy(max_error=1e-6)
    assert {run.attend(Site(0, step), make_call(), "sage") for step in range(3)} == {Declined("over max_error", True)}
    (row,) = run.tally.calls()["declined"]
    assert (row["backend"], row["calls"], len(card.runs)) == ("pytorch", 3, 2)


@pytest.mark.parametrize("spoiled", range(3))
def test_a_layer_is_not_blamed_for_spoiled_inputs(spoiled):
    run, call = policy(), make_call()
    call[spoiled][0, 0, 3, 0] = math.nan
    assert run.attend(Site(0), call) == Declined("the call's inputs are not finite", exact=True)
    assert run.choose(Site(0), call) == Route("fast")


def test_a_variant_that_fails_its_self_check_is_tried_once(card):
    def fail(result, keywords):
        raise kernel.KernelUnavailable("the self-check failed")

    run, card.spoil = policy(), fail
    assert {run.attend(Site(), make_call()) for _ in range(3)} == {Declined("the self-check failed")}
    assert len(card.runs) == 1


def test_one_calls_fault_leaves_int8_on_for_its_shape():
    run = policy()
    assert "scale is inf" in run.attend(Site(), make_call(scale=math.inf)).reason
    assert error_of(run.attend(Site(), make_call()), make_call()) < 0.03


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("the card is full"),
        getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: out of memory\nSearch for `cudaErrorMemory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
@pytest.mark.parametrize(
    ("too_large", "taken"),
    [
        (["sparse fast"], "fast"),
        (["sparse fast", "fast"], "accurate"),
        (["sparse fast", "fast", "accurate"], None),
        (["probe"], None),
    ],
)
def test_a_call_without_room_takes_the_next_path_and_the_next_call_tries_again(monkeypatch, too_large, taken, error):
    def full(name):
        if name in too_large:
            raise error

    run, call = policy(tolerance=0.03, min_tokens=1), make_call(keys=128)
    draw_with(monkeypatch, lambda tolerance: (0, 0), 0.3)
    with monkeypatch.context() as cap:
        cap.setattr(run.engine, "run", lambda route, call, go=run.engine.run: full(route.name) or go(route, call))
        cap.setattr(rules, "Probe", lambda *call, make=rules.Probe: full("probe") or make(*call))
        answer = run.attend(Site(), call)
    if taken:
        (row,) = run.tally.calls()["int8"]
        assert (row["precision"], row["sparse"], row["detour"]) == (taken, False, "out of memory")
    else:
        assert answer == Declined("out of memory")
    assert run.choose(Site(), call).name == "sparse fast"


def test_another_fault_of_the_card_is_not_hidden(card):
    def fail(result, keywords):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    card.spoil = fail
    with pytest.raises(RuntimeError, match="illegal"):
        policy().attend(Site(), make_call())


@pytest.mark.parametrize(
    ("gain", "site", "keys", "expected"),
    [
        (0.95, {}, 128, "sparse fast"),
        (0.7, {}, 128, Declined(SLOWER)),
        (0.95, {}, 64, Declined(SLOWER)),
        (0.95, {"dense": Detour.LAST_STEPS}, 128, Declined("dense_last_steps")),
        (0.95, {"dense": Detour.WARM_UP}, 128, Declined("warm-up", exact=True)),
    ],
)
def test_sparsity_runs_where_dense_int8_is_about_even_with_stock(monkeypatch, gain, site, keys, expected):
    monkeypatch.setattr(engine, "is_faster", lambda *_, least_gain=1.05, **__: gain >= least_gain)
    answer = policy(tolerance=0.03).choose(Site(**site), make_call(keys=keys))
    assert getattr(answer, "name", answer) == expected


def test_sparsity_on_a_card_where_stock_is_far_faster_advises_nothing_else(monkeypatch):
    monkeypatch.setattr(engine, "is_faster", lambda *_, **__: False)
    run = policy(tolerance=0.03)
    run.attend(Site(), make_call(keys=128))
    (effect,) = effects(Asked(0.03), run.tally.calls(), run.tally.findings())
    assert effect.text == f"Sparsity did nothing: {SLOWER}. Turn it off here."


def test_a_precision_is_timed_only_once_a_call_needs_it(card, monkeypatch):
    run, timed = policy(), []
    monkeypatch.setattr(engine, "is_faster", lambda *sizes, **_: timed.append(sizes[6]) or True)
    run.attend(Site(0), make_call())
    assert timed == ["fast"]
    card.spoil = lambda result, keywords: keywords["precision"] == "fast" and result.mul_(2)
    run.attend(Site(1), make_call())
    assert timed == ["fast", "accurate"]


def test_a_rejected_call_is_put_down_to_the_guard_where_accurate_is_too_slow(card):
    run, card.spoil = policy(), lambda result, keywords: result.mul_(2)
    assert {run.attend(Site(0, step), make_call(keys=34)) for step in range(2)} == {Declined("over max_error", True)}


def test_a_call_in_a_cuda_graph_is_dense_and_waits_for_nothing(monkeypatch):
    monkeypatch.setattr(rules, "is_capturing", lambda: True)
    run = policy(tolerance=0.03)
    run.attend(Site(), make_call(keys=128))
    (row,) = run.tally.calls()["int8"]
    assert (row["sparse"], row["detour"], run.tally.findings()["probes"]) == (False, Detour.GRAPH, 0)


def test_the_share_is_of_work_and_tallies_add_up():
    total = Tally()
    for calls in ([make_call(keys=96)], [make_call(keys=8)] * 3):
        run = policy()
        for call in calls:
            run.attend(Site(), call, "sage")
        total.add(run.tally)
    counts = total.calls()
    assert (counts["int8_calls"], counts["declined_calls"], counts["int8_share"]) == (1, 3, 0.8)
    assert counts["declined"] == [
        {"reason": SLOWER, "backend": "sage", "shape": [1, 2, 24, 8, 32], "calls": 3, "share": 0.2}
    ]


@pytest.mark.parametrize(("ours", "theirs", "said"), [(999, 1, "over 99%"), (1, 999, "under 1%"), (3, 1, "75%")])
def test_a_share_is_never_rounded_to_all_or_nothing(ours, theirs, said):
    tally = Tally()
    tally.ran(Route("fast"), (1, 1, 1, ours, 1), "sm_89", 1)
    tally.declined(SLOWER, (1, 1, 1, theirs, 1), "sage")
    assert f"INT8 did {said} of" in count_line(tally.calls())


def test_sdpa_is_taken_over_only_in_the_block_and_the_thread():
    run, (q, k, v) = policy(), make_call()[:3]

    def sdpa(**keywords):
        return functional.scaled_dot_product_attention(q, k, v, **keywords)

    stock, causal = sdpa(), sdpa(is_causal=True, scale=0.1)
    with Takeover(run), ThreadPoolExecutor(1) as pool:
        ours, elsewhere = sdpa(is_causal=True, scale=0.1), pool.submit(sdpa).result()
        flat = functional.scaled_dot_product_attention(q[0], k[0], v[0])
    assert 0 < (ours - causal).norm() < 0.03 * causal.norm()
    assert torch.equal(elsewhere, stock) and torch.equal(sdpa(), stock) and torch.allclose(flat, stock[0], atol=0.02)
    assert (run.tally.calls()["int8_calls"], run.tally.calls()["declined_calls"]) == (1, 0)


@pytest.mark.parametrize("fault", ["ungrouped heads", "causal and masked", "flat mask", "mask of another type"])
def test_a_call_that_torch_has_its_own_answer_to_gets_that_answer(fault):
    run, (q, k, v) = policy(), make_call()[:3]
    arguments = {
        "ungrouped heads": (q.repeat(1, 2, 1, 1), k, v),
        "causal and masked": (q, k, v, KEY_MASK, 0.0, True),
        "flat mask": (q, k, v, KEY_MASK[0]),
        "mask of another type": (q, k, v, KEY_MASK.half()),
    }[fault]

    def answer():
        try:
            return functional.scaled_dot_product_attention(*arguments).tolist()
        except (RuntimeError, IndexError) as error:
            return str(error)

    torchs = answer()
    with Takeover(run):
        assert answer() == torchs


def test_the_density_is_of_every_sparse_call_and_not_only_of_the_checked(monkeypatch):
    run = policy(min_tokens=1, tolerance=0.1)
    for step, density in enumerate((0.9, 0.3, 0.2, 0.2)):
        draw_with(monkeypatch, lambda tolerance: (0, 0), density)
        run.attend(Site(0, step), make_call(keys=128))
    assert (run.tally.findings()["probes"], run.tally.findings()["density"]) == (1, pytest.approx(0.4))


def test_a_taken_call_follows_autocast():
    run, (q, k, v) = policy(), make_call(dtype=torch.float32)[:3]
    with torch.autocast("cpu", torch.bfloat16), Takeover(run):
        result = functional.scaled_dot_product_attention(q, k, v.bfloat16())
    assert result.dtype == torch.bfloat16 and run.tally.calls()["int8_calls"] == 1


def test_a_mask_is_dense_where_the_kernel_says_so():
    assert not make_call(mask=KEY_MASK.expand(1, 2, 24, 40)).has_dense_mask
    assert make_call(mask=KEY_MASK.repeat(24, 1)).has_dense_mask
    q, k, v, by_head = make_call(mask=KEY_MASK.repeat(2, 1, 1))[:4]
    assert not Call(q, k, v, by_head).has_dense_mask and Call(q, k[:, :1], v[:, :1], by_head).has_dense_mask


def test_a_warm_up_does_nothing_without_sparsity():
    call = Call(*torch.zeros(3, 1, 1, 8, 32))
    assert Policy(Settings(engine="reference")).choose(Site(dense=Detour.WARM_UP), call).precision == "fast"
