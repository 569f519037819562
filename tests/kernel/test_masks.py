import itertools

import pytest
import torch

from .engines import all_engines, oracle, worst_head

BATCH, HEADS, QUERIES, KEYS = 2, 2, 140, 403
LOWEST = torch.finfo(torch.bfloat16).min


def additive(keep, dtype=torch.bfloat16, fill=-torch.inf):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, fill)


FORMS = {
    "bool": lambda keep: keep,
    "-inf": additive,
    "lowest": lambda keep: additive(keep, fill=LOWEST),
    "-10000": lambda keep: additive(keep, fill=-10000),
}
forms = pytest.mark.parametrize("form", FORMS)
dense_or_not = pytest.mark.parametrize("rows", [1, QUERIES], ids=["keys", "dense"])


def inputs(engine, dim=128, **options):
    return engine.inputs(BATCH, HEADS, QUERIES, KEYS, dim, **options)


@all_engines
@pytest.mark.parametrize("boolean", [True, False])
def test_every_broadcast_form(engine, boolean):
    shapes = [*itertools.product(*((1, n) for n in (BATCH, HEADS, QUERIES, KEYS))), (QUERIES, KEYS), (KEYS,), ()]
    for shape in shapes:
        mask = engine.noise(*shape)
        engine.check(*inputs(engine), mask > -0.8 if boolean else mask.bfloat16())


@all_engines
@dense_or_not
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 40), (torch.float32, 128), (torch.bfloat16, 256)], ids=str)
def test_log_weights_of_every_dtype(engine, rows, dtype, dim):
    engine.check(*inputs(engine, dim), (2 * engine.noise(BATCH, 1, rows, KEYS)).to(dtype))


@all_engines
def test_mask_layout_changes_no_bit(engine):
    q, k, v = engine.inputs(1, 2, 96, 256, 128)
    mask = engine.noise(96, 256).bfloat16()
    expected = engine.check(q, k, v, mask)
    wide = mask.new_empty(96, 272)
    for view in (mask.new_empty(256, 96).T, wide[:, 8:264], wide[:, 1:257], wide[:, 16:]):
        assert torch.equal(engine(q, k, v, view.copy_(mask)), expected)
    assert torch.equal(engine(q, k, v, mask[0].expand(1, 2, 96, 256)), engine(q, k, v, mask[0]))


@all_engines
@dense_or_not
def test_masks_per_head_with_grouped_queries(engine, rows):
    engine.check(*engine.inputs(2, 4, QUERIES, KEYS, 128, kv_heads=2), engine.noise(2, 4, rows, KEYS) > 0)


@all_engines
@forms
@dense_or_not
@pytest.mark.parametrize("key", [0, KEYS - 1])
def test_one_key_allowed_gives_its_value(engine, form, rows, key):
    q, k, v = inputs(engine)
    keep = (torch.arange(KEYS, device=q.device) == key).repeat(rows, 1)
    assert torch.equal(engine(q, k, v, FORMS[form](keep)), v[:, :, key : key + 1].expand_as(q))


@all_engines
@forms
@dense_or_not
def test_what_is_masked_never_affects_the_result(engine, form, rows):
    q, k, v = inputs(engine)
    keep = engine.noise(KEYS) > -1
    keep[:150] = keep[-60:] = False
    mask = FORMS[form](keep.repeat(rows, 1))
    expected = engine.check(q, k, v, mask)
    for junk in (1e30, torch.nan, torch.inf):
        spoiled = (t.masked_fill(~keep[:, None], junk) for t in (k, v))
        assert torch.equal(engine(q, *spoiled, mask), expected)


@all_engines
@pytest.mark.parametrize("form", ["bool", "-inf", "lowest"])
@dense_or_not
def test_fully_masked_rows_give_what_sdpa_gives(engine, form, rows):
    q, k, v = inputs(engine)
    keep = engine.noise(BATCH, 1, rows, KEYS) > 0
    keep[1, :, -9:] = False
    mask = FORMS[form](keep)
    out, exact = engine.check(q, k, v, mask), oracle(q, k, v, mask)
    assert worst_head(out[1:, :, -9:], exact[1:, :, -9:]) < 0.02


@all_engines
def test_rows_whose_first_tiles_are_masked(engine):
    keep = torch.ones(QUERIES, KEYS, dtype=torch.bool, device=engine.device)
    keep[::2, :300] = False
    for form in FORMS.values():
        engine.check(*inputs(engine), form(keep))


@all_engines
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (300, 1), (777, 777), (200, 650), (650, 200)])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_causal_is_aligned_as_in_sdpa(engine, queries, keys, dim):
    engine.check(*engine.inputs(1, 2, queries, keys, dim), causal=True)


@all_engines
def test_causal_ignores_keys_past_the_last_query(engine):
    q, k, v = inputs(engine)
    expected = engine(q, k, v, causal=True)
    k[:, :, QUERIES:] = v[:, :, QUERIES:] = torch.nan
    assert torch.equal(engine(q, k, v, causal=True), expected)


@all_engines
@dense_or_not
def test_causal_with_a_mask(engine, rows):
    engine.check(*inputs(engine), engine.noise(BATCH, 1, rows, KEYS) > -0.5, causal=True)


@all_engines
@pytest.mark.parametrize("form", ["-10000", "lowest"])
def test_causal_rows_that_see_only_padding_attend_to_it(engine, form):
    keep = torch.arange(KEYS, device=engine.device) >= 100
    engine.check(*inputs(engine), FORMS[form](keep), causal=True)


@all_engines
def test_causal_with_a_steep_bias_per_key(engine):
    q, k, v = engine.inputs(1, 2, KEYS, KEYS, 128)
    engine.check(q, k, v, 32.0 * torch.arange(KEYS, device=q.device), causal=True)


@all_engines
@pytest.mark.parametrize("form", ["bool", "-inf", "lowest"])
def test_padding_of_rows_and_keys_together(engine, form):
    q, k, v = engine.inputs(2, 4, KEYS, KEYS, 128, kv_heads=2)
    keep = torch.arange(KEYS, device=q.device) < 300
    mask = FORMS[form](keep[:, None] & keep)
    expected = engine.check(q, k, v, mask)[:, :, :300]
    k[:, :, 300:] *= 1000
    v[:, :, 300:] *= 1000
    assert torch.equal(engine.check(q, k, v, mask)[:, :, :300], expected)


@all_engines
@dense_or_not
def test_the_largest_entry_picks_its_key(engine, rows):
    q, k, v = inputs(engine)
    mask = q.new_zeros(rows, KEYS)
    mask[:, 5] = -LOWEST
    assert torch.equal(engine(q, k, v, mask), v[:, :, 5:6].expand_as(q))
