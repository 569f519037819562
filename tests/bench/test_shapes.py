import pytest

from int8_attention.bench.shapes import GROUPS, SHAPES, Shape, select


def test_groups_expand_in_order_without_repeats():
    assert [shape.name for shape in select(["wan-480p", "long"])] == ["wan-480p", "flux-2k", "wan-720p"]


def test_every_group_names_known_shapes_and_hides_none():
    assert {name for members in GROUPS.values() for name in members} <= set(SHAPES)
    assert not set(GROUPS) & set(SHAPES)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1x24x4096x128", Shape("1x24x4096x128", 1, 24, 4096, 4096, 128)),
        ("1 \u00d7 2 \u00d7 64 \u00d7 32", Shape("1x2x64x32", 1, 2, 64, 64, 32)),
        (" 2, 8, 100, 77, 40 ", Shape("2x8x100x77x40", 2, 8, 100, 77, 40)),
        ("1 X 4 X 64 X 32-causal", Shape("1x4x64x32-causal", 1, 4, 64, 64, 32, causal=True)),
    ],
)
def test_custom_shapes(text, shape):
    assert select([text]) == [shape]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flax", "one of: .*flux"),
        ("1x2x3", "BATCHxHEADSxTOKENSxDIM"),
        ("1x2x-3x64", "Unknown shape"),
        ("1x0x64x64", "size of 0"),
        ("1x1x64x512", "head dim 512, and the limit is 256"),
        ("1x1x64x32x64-causal", "as many queries as keys"),
    ],
)
def test_bad_shapes_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        select([text])


def test_operations_count_both_products_and_halve_when_causal():
    full, causal = select(["2x3x5x7", "2x3x5x7-causal"])
    assert (full.operations, causal.operations) == (4200, 2100)
