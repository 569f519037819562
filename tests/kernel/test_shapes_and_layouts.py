import random

import pytest
import torch

from .engines import all_engines, gpu_engines, oracle, worst_head


@all_engines
@pytest.mark.parametrize("dim", [1, 20, 32, 40, 64, 72, 80, 96, 128, 160, 200, 256])
def test_head_dims(engine, dim):
    engine.check(*engine.inputs(2, 2, 261, 395, dim))


@all_engines
@pytest.mark.parametrize("dim", [64, 128])
def test_fp16(engine, dim):
    engine.check(*engine.inputs(1, 3, 300, 520, dim, dtype=torch.float16))


@all_engines
@pytest.mark.parametrize("dim", [63, 128, 256])
def test_float32_keeps_what_16_bits_would_lose(engine, dim):
    q, k, v = engine.inputs(1, 2, 200, 300, dim, dtype=torch.float32)
    out = engine.check(q, k + 1e4, v + 1e4)
    assert worst_head(out - 1e4, oracle(q, k, v)) < 0.04


@all_engines
@pytest.mark.parametrize("causal", [False, True])
def test_the_log_sum_exp_has_what_centring_removed(engine, causal):
    q, k, v = engine.inputs(2, 4, 210, 300, 128, kv_heads=2)
    q, k = q + engine.noise(128).bfloat16(), k + 5 * engine.noise(128, seed=2).bfloat16()
    mask = engine.noise(2, 1, 210, 300) > -1
    mask[1, :, 7] = False
    out, lse = engine(q, k, v, mask, causal=causal, scale=-0.08, return_lse=True)
    logits = -0.08 * q.double() @ k.double().repeat_interleave(2, 1).mT
    exact = logits.where(mask.tril() if causal else mask, -torch.inf).logsumexp(3)
    assert torch.equal(out, engine(q, k, v, mask, causal=causal, scale=-0.08))
    torch.testing.assert_close(lse, exact.float(), rtol=0, atol=0.06)


@all_engines
@pytest.mark.parametrize(
    "shape",
    [(1, 20, 9, 9), (9, 20, 12, 12), (1, 2, 1001, 503), *((1, 2, 1, keys) for keys in (1, 63, 65, 127, 128, 129))],
    ids=str,
)
def test_tails_after_a_call_on_nans_and_inside_a_buffer_of_nans(engine, shape):
    inputs = engine.inputs(*shape, 128)
    engine(*(torch.full_like(t, torch.nan) for t in inputs))
    views = []
    for t in inputs:
        buffer = t.new_full([size + 16 for size in t.shape], torch.nan)
        views.append(buffer[8:-8, 8:-8, 8:-8, 8:-8].copy_(t))
    assert torch.equal(engine.check(*views), engine(*inputs))


def fused(t):
    batch, heads, tokens, dim = t.shape
    return t.new_empty(batch, tokens, 3, heads, dim)[:, :, 1].transpose(1, 2)


LAYOUTS = {
    "head-major": lambda t: t.new_empty(t.shape),
    "fused projection": fused,
    "odd address": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape),
    "odd rows": lambda t: t.new_empty(*t.shape[:3], t.shape[3] + 3)[..., :-3],
    "channel-major": lambda t: t.new_empty(t.mT.shape).mT,
    "any stride on an axis of size 1": lambda t: t.new_empty_strided(t.shape, (12345, *t.stride()[1:])),
}


@all_engines
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit_and_inputs_stay_untouched(engine, layout):
    inputs = engine.inputs(1, 3, 150, 270, 64)
    views = [LAYOUTS[layout](t).copy_(t) for t in inputs]
    assert torch.equal(engine(*views), engine(*inputs))
    assert all(map(torch.equal, views, inputs))


@all_engines
def test_keys_broadcast_over_the_batch(engine):
    q, k, v = engine.inputs(3, 2, 70, 200, 64)
    engine.check(q, k[:1].expand_as(k), v[:1].expand_as(v))


@all_engines
@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_grouped_queries(engine, kv_heads):
    q, k, v = engine.inputs(2, 6, 210, 300, 128, kv_heads=kv_heads)
    engine.check(q + engine.noise(2, 6, 1, 128).bfloat16() / 2, k, v)


@all_engines
@pytest.mark.parametrize("scale", [0.03, -0.1, 0.0])
def test_scale(engine, scale):
    engine.check(*engine.inputs(1, 2, 130, 300, 64), scale=scale)


@all_engines
@pytest.mark.parametrize(
    "shape", [(0, 2, 5, 5, 64), (1, 0, 5, 5, 64), (1, 2, 0, 5, 64), (1, 2, 5, 0, 64), (1, 2, 5, 5, 0)]
)
def test_empty_tensors(engine, shape):
    q, k, v = engine.inputs(*shape)
    assert torch.equal(engine(q, k, v), torch.zeros_like(q))


@all_engines
@pytest.mark.parametrize("seed", range(16))
def test_random_calls(engine, seed):
    pick = random.Random(seed)
    batch, kv_heads, group = pick.randint(1, 3), pick.randint(1, 3), pick.choice([1, 1, 2])
    queries, keys = (pick.choice([pick.randint(1, 70), pick.randint(1, 800)]) for _ in range(2))
    inputs = engine.inputs(batch, kv_heads * group, queries, keys, 128, kv_heads=kv_heads, seed=seed)
    gain = 10 ** pick.uniform(-12, 12)
    gains = (gain * pick.uniform(0.01, 1), 1 / gain, 10 ** pick.uniform(-20, 30))
    q, k, v = (LAYOUTS[pick.choice(list(LAYOUTS)[:5])](t).copy_(t * g) for t, g in zip(inputs, gains, strict=True))
    mask = engine.noise(*(pick.choice([1, n]) for n in (batch, kv_heads * group, queries)), keys, seed=seed)
    mask = pick.choice([None, mask > -0.7, mask.masked_fill(mask < -0.7, -torch.inf).bfloat16()])
    engine.check(q, k, v, mask, causal=pick.random() < 0.3)


@gpu_engines
def test_row_stride_that_passes_2_to_the_31(engine):
    buffer = torch.empty(1, 1, 2112, 2**20, dtype=torch.bfloat16, device="cuda")
    inputs = engine.inputs(1, 1, 2112, 2112, 128)
    engine.check(*(buffer[..., 128 * i : 128 * (i + 1)].copy_(t) for i, t in enumerate(inputs)))


def needs_memory(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@gpu_engines
@pytest.mark.parametrize(("queries", "keys"), [(128, 299_700), (299_700, 130)])
def test_more_than_2_to_the_31_elements(engine, queries, keys):
    needs_memory(12)
    generator = torch.Generator("cuda").manual_seed(0)
    q, k = (
        torch.randn(1, n, 56, 128, generator=generator, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for n in (queries, keys)
    )
    v = k.roll(1, 3) if keys < queries else k
    assert max(q.numel(), k.numel()) > 2**31
    out = engine(q, k, v)[:, ::55, -128:].clone()
    error = worst_head(out, oracle(q[:, ::55, -128:], k[:, ::55], v[:, ::55]))
    del q, k, v
    torch.cuda.empty_cache()
    assert error < 0.03


@gpu_engines
def test_many_heads_and_many_blocks_per_multiprocessor(engine):
    q, k, v = engine.inputs(70, 1000, 3, 5, 32)
    assert worst_head(engine(q, k, v), oracle(q, k, v)) < 0.05
