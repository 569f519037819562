import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.reference.draw import FULL_REACH, weight_of, weight_variance
from int8_attention.kernel.reference.random_numbers import RandomNumbers
from int8_attention.kernel.runtime import launch, plan

from .engines import AGREEMENT, all_engines, drawing_engines, gpu_engines, oracle, worst_head

TOKENS = 2500


def row_errors(out, expected):
    return (out.double() - expected.double()).norm(dim=3) / expected.double().norm(dim=3)


def check(engine, q, k, v, mask=None, **options):
    """The result and the densities, which on a GPU must be the reference's but for a rare draw."""
    out, density = engine.sparse(q, k, v, mask, return_density=True, **options)
    assert (out.shape, out.dtype) == (q.shape, q.dtype) and out.isfinite().all()
    if engine.device != "cpu":
        expected, drawn = engine.reference.sparse(q, k, v, mask, return_density=True, **options)
        assert row_errors(out, expected).quantile(0.85) < AGREEMENT
        torch.testing.assert_close(density, drawn, rtol=0, atol=0.02)
    return out, density


@all_engines
@pytest.mark.parametrize("dim", [40, 64, 128])
def test_a_looser_tolerance_draws_fewer_tiles_and_each_holds(engine, dim):
    q, k, v = engine.video(1, 2, TOKENS, dim)
    exact, densities = oracle(q, k, v), []
    for tolerance in (0.03, 0.1, 0.2):
        out, density = check(engine, q, k, v, tolerance=tolerance)
        assert worst_head(out, exact) < tolerance
        densities.append(density.mean())
    assert densities[0] > densities[1] > densities[2] and densities[2] < 0.6


@all_engines
def test_the_mean_over_seeds_approaches_the_dense_result(engine):
    q, k, v = engine.video(1, 1, 8192, 64)
    q = q[:, :, 4000:4128] / 2
    exact = oracle(q, k, v)
    draws = torch.stack([engine.sparse(q, k, v, density=0.3, seed=7919 * seed).double() for seed in range(64)])
    single = (draws - exact).square().mean().sqrt()
    assert single > 0.02 * exact.square().mean().sqrt()
    assert (draws.mean(0) - exact).square().mean().sqrt() < single / 4


@drawing_engines
@pytest.mark.parametrize("rows", [slice(0, 4), slice(1000, 1001), slice(-3, None)], ids=str)
def test_a_few_rows_that_look_elsewhere_keep_the_tolerance(engine, rows):
    q, k, v = engine.video(1, 2, TOKENS, 128)
    q[:, :, rows] = q[:, :, 1700:1701].clone()
    outs, densities = zip(*(check(engine, q, k, v, tolerance=0.1, seed=seed) for seed in range(3)), strict=True)
    # One row's error is one random number, so it is taken over several seeds.
    got, exact = torch.cat([out[:, :, rows] for out in outs], 2), oracle(q[:, :, rows], k, v).repeat(1, 1, 3, 1)
    assert torch.stack(densities).max() < 0.8 and worst_head(got, exact) < 0.1


@all_engines
@pytest.mark.parametrize("dim", [64, 128])
def test_gaussian_input_goes_dense(engine, dim):
    inputs = engine.inputs(1, 2, 300, TOKENS, dim)
    out, density = engine.sparse(*inputs, tolerance=kernel.TOLERANCES["aggressive"], return_density=True)
    assert (density == 1).all() and torch.equal(out, engine(*inputs))
    assert check(engine, *inputs, tolerance=1.0)[1].max() < 0.8


@all_engines
def test_density_fixes_the_share(engine):
    inputs = engine.video(1, 2, TOKENS, 128)
    for share in (0.2, 0.6):
        assert (check(engine, *inputs, density=share)[1] - share).abs().max() < 0.04
    assert check(engine, *inputs, density=1e-6)[1].max() < 0.06
    assert torch.equal(engine.sparse(*inputs, density=1), engine(*inputs))


@all_engines
def test_draws_follow_the_seed_and_not_the_place_in_the_batch(engine):
    inputs = engine.video(3, 2, 1100, 128)
    out = engine.sparse(*inputs, density=0.4, seed=2**62 + 5)
    assert torch.equal(engine.sparse(*(t[2:] for t in inputs), density=0.4, seed=2**62 + 5), out[2:])
    for other in (5, 2**62 + 6):
        assert not torch.equal(engine.sparse(*inputs, density=0.4, seed=other), out)


@all_engines
def test_like_inputs_get_like_noise(engine):
    # CFG multiplies whatever differs between its two prompts.
    q, k, v = engine.video(1, 2, TOKENS, 128)
    near = (q + 0.03 * engine.noise(*q.shape)).bfloat16()
    first, second = (engine.sparse(x, k, v, density=0.25) - oracle(x, k, v) for x in (q, near))
    assert (first - second).norm() < 0.4 * first.norm()


@drawing_engines
def test_slightly_other_chances_move_the_result_only_slightly(engine):
    # Whole tiles that came and went would move it by over twice this limit.
    q, k, v = engine.video(1, 2, TOKENS, 64)
    q, k, v = q[:, :, :1536].half() / 2, k.half(), v.half()
    first, second, dense = (engine.sparse(q, k, v, density=share).float() for share in (0.3, 0.303, 1))
    assert 0 < (first - second).norm() < 0.1 * (first - dense).norm()


def test_a_weight_has_the_mean_1_and_the_counted_variance_at_every_reach():
    reach, number = torch.linspace(0.01, FULL_REACH, 50)[:, None], (torch.arange(20_000) + 0.5) / 20_000
    weights = weight_of(reach, number).where(number < reach, 0)
    torch.testing.assert_close(weights.mean(1), torch.ones(50), rtol=0, atol=1e-3)
    torch.testing.assert_close(weights.var(1), weight_variance(reach[:, 0]), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(weights[-1], torch.ones_like(number))


@drawing_engines
def test_the_errors_of_successive_steps_cancel(engine):
    q, k, v = engine.video(1, 2, TOKENS, 64)
    q = q[:, :, :768]
    dense = engine(q, k, v).float()

    def mean_error(calls):
        return (sum(engine.sparse(q, k, v, density=0.3, **call).float() for call in calls) / len(calls) - dense).norm()

    assert mean_error([{"step": i} for i in range(13)]) < 0.8 * mean_error([{"seed": i} for i in range(13)])


@all_engines
@pytest.mark.parametrize("text_last", [False, True])
@pytest.mark.parametrize("density", [0.3, 1])
def test_prompts_of_two_lengths_share_their_errors(engine, text_last, density):
    video, text = engine.video(1, 2, 2100, 64), engine.inputs(1, 2, 100, 100, 64, seed=5)

    def error(words):
        parts = ((x, y[:, :, :words] / 4) for x, y in zip(video, text, strict=True))
        q, k, v = (torch.cat(pair if text_last else pair[::-1], 2).half() for pair in parts)
        difference = engine.sparse(q, k, v, density=density, text_last=text_last) - oracle(q, k, v)
        return difference[:, :, :2100] if text_last else difference[:, :, words:]

    # Errors that had nothing in common would give 1.4.
    assert (error(100) - error(7)).norm() < 0.8 * error(100).norm()


@all_engines
@pytest.mark.parametrize(("queries", "keys"), [(1, 129), (700, 1025), (1301, 300), (5, 2177)])
def test_unequal_lengths_and_grouped_heads(engine, queries, keys):
    q, k, v = engine.video(2, 4, max(queries, keys), 128, kv_heads=2)
    q, k, v = q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]
    assert worst_head(check(engine, q, k, v, tolerance=0.1)[0], oracle(q, k, v)) < 0.1


@all_engines
@pytest.mark.parametrize("boolean", [True, False])
def test_padding_is_never_drawn_or_read(engine, boolean):
    q, k, v = engine.video(2, 2, TOKENS, 128)
    keep = torch.arange(TOKENS, device=q.device) < torch.tensor([1210, 0], device=q.device).view(2, 1, 1, 1)
    mask = keep if boolean else engine.noise(TOKENS).bfloat16().where(keep, -torch.inf)
    out, density = engine.sparse(q, k, v, mask, tolerance=0.1, return_density=True)
    assert density[0].max() <= 0.5 and not out[1].any()
    assert worst_head(out[:1], oracle(q, k, v, mask)[:1]) < 0.1
    spoiled = (t.where(keep.mT, torch.nan) for t in (k, v))
    assert torch.equal(engine.sparse(q, *spoiled, mask, tolerance=0.1), out)
    check(engine, q[:1], k[:1], v[:1], mask[:1], density=0.5)


@all_engines
def test_other_calls_run_dense(engine):
    for dim, keys, mask in ((160, 400, None), (128, 30, None), (128, 400, engine.noise(100, 400) > 0)):
        inputs = engine.inputs(1, 2, 100, keys, dim)
        out, density = engine.sparse(*inputs, mask, density=0.2, return_density=True)
        assert (density == 1).all() and torch.equal(out, engine(*inputs, mask))


def test_random_numbers_are_uniform_and_spread_evenly():
    numbers = torch.stack([RandomNumbers(seed, 0, 3, torch.device("cpu")).of_tiles(40, 64) for seed in range(1024)])
    drawn = (numbers < 0.25).float()
    assert (drawn.mean(0) - 0.25).abs().max() < 0.06
    assert (drawn.unflatten(2, (-1, 16)).sum(3) == 4).all()
    assert (drawn.unfold(1, 12, 1).sum(3) - 3).abs().max() <= 2


@gpu_engines
def test_launching_heads_in_groups_changes_no_bit(engine, monkeypatch):
    inputs = engine.video(2, 6, 1500, 128, kv_heads=3)
    expected = engine.sparse(*inputs, return_density=True)
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(plan, "sparse_heads_per_launch", lambda *_: 4)
    assert all(map(torch.equal, engine.sparse(*inputs, return_density=True), expected))


@gpu_engines
def test_300000_tokens(engine):
    q, k, v = engine.video(1, 1, 300_001, 128)
    out, density = engine.sparse(q, k, v, tolerance=0.1, return_density=True)
    assert density.max() < 0.5 and worst_head(out[:, :, ::1000], oracle(q[:, :, ::1000], k, v)) < 0.1
