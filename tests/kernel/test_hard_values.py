import math

import pytest
import torch

from int8_attention import kernel

from .engines import all_engines, dense_and_sparse_engines, oracle, worst_head


@dense_and_sparse_engines
@pytest.mark.parametrize("gain", [1e-30, 3e4, 6e37])
def test_values_of_any_size(engine, gain):
    q, k, v = engine.inputs(1, 2, 200, 520, 128)
    engine.check(q, k, v * gain)


@dense_and_sparse_engines
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_values_at_the_largest_of_the_type_do_not_overflow(engine, dtype):
    q, k, v = engine.inputs(1, 2, 200, 300, 128, dtype=dtype)
    engine.check(4 * q, 4 * k, v.sign() * torch.finfo(dtype).max, limit=0.15)


@dense_and_sparse_engines
@pytest.mark.parametrize("gain", [100, 1e4, 1e15])
def test_huge_logits_pick_the_right_key(engine, gain):
    _, k, v = engine.inputs(1, 2, 1, 520, 128)
    engine.check(k.flip(2) * gain, k * gain, v)


@dense_and_sparse_engines
@pytest.mark.parametrize("gain", [100, 1e15, 6e37])
def test_huge_random_logits_stay_among_the_values(engine, gain):
    q, k, v = engine.inputs(1, 2, 200, 520, 128)
    out = engine(q * gain, k * gain, v)
    assert out.abs().max() <= 1.05 * v.abs().max()
    if gain < 1e30:
        # Near ties may fall either way; nearly all rows must have the exact winner.
        assert ((out - oracle(q * gain, k * gain, v)).norm(dim=3) < 1).float().mean() > 0.9


DEGENERATE = {
    "zero keys": lambda q, k, v: k.zero_(),
    "tiny keys": lambda q, k, v: k.mul_(1e-6),
    "keys all alike": lambda q, k, v: k.copy_(k[:, :, :1].clone()),
    "zero queries": lambda q, k, v: q.zero_(),
    "queries all alike": lambda q, k, v: q.copy_(q[:, :, :1].clone()),
    "a zero channel of V": lambda q, k, v: v[..., 3].zero_(),
    "a constant channel of Q": lambda q, k, v: q[..., 3].fill_(5),
    "zero values": lambda q, k, v: v.zero_(),
    "all zero": lambda *tensors: [t.zero_() for t in tensors],
    "one query that is not zero": lambda q, k, v: q[:, :, :-1].zero_(),
    "one key that is not zero": lambda q, k, v: k[:, :, :-1].zero_(),
    "one value that is not zero": lambda q, k, v: (v[:, :, 1:].zero_(), q.mul_(0.3)),
}


@dense_and_sparse_engines
@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("dim", [40, 128])
def test_zero_scales(engine, case, dim):
    q, k, v = engine.inputs(1, 2, 600, 257, dim)
    DEGENERATE[case](q, k, v)
    engine.check(q, k, v)


@dense_and_sparse_engines
@pytest.mark.parametrize("dim", [128, 256])
def test_scores_at_the_limit_of_the_integers(engine, dim):
    # One channel, rotated, fills every byte to its limit.
    q, k, v = engine.inputs(1, 2, 256, 256, dim)
    sign = engine.noise(1, 2, 256, 1).sign()
    q[...] = k[...] = 0
    q[..., :1], k[..., :1] = 3 * sign + 20, 0.5 * sign
    engine.check(q, k, v)


@dense_and_sparse_engines
@pytest.mark.parametrize("density", [0.5, 0.1, 0.01])
def test_sparse_values(engine, density):
    q, k, v = engine.inputs(1, 2, 64, 8192, 128)
    engine.check(q, k, v * (engine.noise(*v.shape).erf().abs() < density))


@dense_and_sparse_engines
def test_loud_channels_of_v_leave_the_others_their_precision(engine):
    q, k, v = engine.inputs(1, 2, 200, 520, 128)
    v[..., :3] *= 1000
    assert worst_head(engine.check(q, k, v)[..., 3:], oracle(q, k, v)[..., 3:]) < 0.03


@dense_and_sparse_engines
def test_a_huge_constant_channel_of_q_that_k_ignores(engine):
    q, k, v = engine.inputs(1, 2, 200, 520, 128)
    q[..., 0], k[..., 0] = 1000, 0
    engine.check(q, k, v)


def loud_channels(engine, gain):
    return torch.ones(128, device=engine.device).index_fill(
        0, torch.tensor([3, 40, 41, 99], device=engine.device), gain
    )


def outliers(engine, case):
    """Inputs that each stress one weakness of 8 bits, and the most error that each precision may have on them."""
    q, k, v = (t.float() for t in engine.inputs(1, 2, 256, 4096, 128))
    q_mean, k_mean, v_mean = engine.noise(3, 1, 2, 1, 128)
    if case == "sink":
        q[..., 0], k[..., 0], v = 8, 0, v + v_mean
        k[:, :, 0] = v[:, :, 0] = 0
        k /= 2
        k[:, :, 0, 0] = math.log(4096) * math.sqrt(128) / 8
    if case == "loud values":
        v[:, :, ::1024] *= 50
    if case == "one huge key":
        k[:, :, 8] = -1000 * q_mean[:, :, 0]
        q = q + 2 * q_mean
    if case in ("last block", "peaked last block"):
        q, k = (q + q_mean) * loud_channels(engine, 4) / 4, (k + k_mean) * loud_channels(engine, 20)
        if case == "peaked last block":
            logits = q @ k.mT / math.sqrt(128)
            q *= 145 / (logits.amax(3) - logits.mean(3)).max()
    return {
        "plain": (q, k, v, 0.02, 0.013),
        "mean of K": (q, k + 20 * k_mean, v, 0.02, 0.013),
        "mean of Q": (q + 4 * q_mean, k, v, 0.02, 0.012),
        "mean of V": (q, k, v + 8 * v_mean, 0.003, 0.003),
        "channels of K": (q / loud_channels(engine, 12), k * loud_channels(engine, 12), v, 0.02, 0.014),
        "channels of both": (q * loud_channels(engine, 4), k * loud_channels(engine, 4), v, 0.02, 0.015),
        "loud values": (1.5 * q, k, v, 0.08, 0.025),
        "one huge key": (q, k, v, 0.2, 0.2),  # its quarter of a tile is lost, but not the rest
        "sink": (q, k, v, 0.025, 0.012),
        "last block": (q, k, 45 * v + 17 * v_mean, 0.018, 0.009),
        "peaked last block": (q, k, 45 * v + 17 * v_mean, 0.04, 0.04),
    }[case]


@dense_and_sparse_engines
@pytest.mark.parametrize(
    "case",
    [
        *("plain", "mean of K", "mean of Q", "mean of V", "channels of K", "channels of both"),
        *("loud values", "one huge key", "sink", "last block", "peaked last block"),
    ],
)
def test_outliers(engine, case):
    q, k, v, fast, accurate = outliers(engine, case)
    engine.check(q.bfloat16(), k.bfloat16(), v.bfloat16(), limit=fast if engine.precision == "fast" else accurate)


@dense_and_sparse_engines
@pytest.mark.parametrize("seed", range(3))
def test_massive_values_that_no_query_attends_to(engine, seed):
    q, k, v = engine.inputs(1, 1, 128, 2400, 128, seed=seed)
    loud = engine.noise(2400, seed=seed + 1).topk(4 + 8 * seed).indices
    q[..., 0], k[..., 0] = 6, 0
    v[:, :, loud, 5 + seed], k[:, :, loud, 0] = 1000, -30
    engine.check(q, k, v, limit=0.05)


@dense_and_sparse_engines
@pytest.mark.parametrize("share", [0.9, 0.99])
def test_a_sink_whose_value_is_close_to_zero(engine, share):
    q, k, v = engine.inputs(1, 2, 128, 2048, 128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0], v[:, :, 0] = 0, v[:, :, 0] / 100
    k[:, :, 0, 0] = (math.log(2048 * share / (1 - share)) + 0.5) * math.sqrt(128) / 8
    engine.check(q, k, v, limit=0.08)


@dense_and_sparse_engines
def test_logits_that_rise_along_the_keys(engine):
    q, k, v = engine.inputs(1, 2, 100, 2000, 128)
    q[..., 0], k[..., 0] = 8, torch.linspace(-200, 200, 2000)
    engine.check(q, k, v, limit=0.05)


@dense_and_sparse_engines
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
@pytest.mark.parametrize("tensor", [1, 2], ids=["k", "v"])
def test_a_bad_key_or_value_shows_in_its_head_alone(engine, junk, tensor):
    inputs = engine.inputs(2, 3, 200, 300, 128)
    expected = engine(*inputs)
    inputs[tensor][1, 1, 17, 5] = junk
    out = engine(*inputs)
    assert out[1, 1].isnan().all()
    out[1, 1] = expected[1, 1]
    assert torch.equal(out, expected)


@dense_and_sparse_engines
def test_a_bad_query_shows_in_its_row_alone(engine):
    q, k, v = engine.inputs(1, 4, 100, 300, 128, kv_heads=2)
    exact = oracle(q, k, v)
    q[0, 1, 10:20, 5] = torch.nan
    out = engine(q, k, v)
    assert torch.equal(out.isnan(), q.isnan().any(3, keepdim=True).expand_as(q))
    assert worst_head(out.where(~out.isnan(), exact), exact) < 0.03


@all_engines
def test_k_range(engine):
    q, k, v = engine.inputs(1, 2, 200, 520, 128)
    plain, exact = engine(q, k, v), oracle(q, k, v)
    assert torch.equal(engine(q, k, v, k_range=1), plain)
    for k_range in (0.4, 6.0):
        out = engine.check(q, k, v, k_range=k_range, limit=0.4)
        assert worst_head(out, exact) > 2 * worst_head(plain, exact)
        assert torch.equal(engine(q, k, v, k_range=torch.tensor([k_range], device=q.device)), out)
    for k_range in (1e-30, 1e30):
        assert engine(q, k, v, k_range=k_range).isfinite().all()
    # A value on the device cannot be refused without a wait, so a bad one counts as 1.
    for junk in (0.0, -1.0, torch.nan, torch.inf):
        assert torch.equal(engine(q, k, v, k_range=torch.tensor(junk, device=q.device)), plain)


def test_exact_attention_is_sdpa():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, n, 300, generator=generator) for heads, n in ((4, 50), (2, 70), (2, 70)))
    keep = torch.rand(2, 1, 50, 70, generator=generator) > 0.5
    keep[0, 0, 3] = False
    for options in ({}, {"causal": True, "scale": 0.02}, {"mask": keep}, {"mask": keep.float().log()}):
        assert worst_head(kernel.exact_attention(q, k, v, **options), oracle(q, k, v, **options)) < 1e-5
