import random

import pytest

from int8_attention.kernel.policy.block_list import BlockList, spans


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("", set()),
        (" \r\n", set()),
        ("0, 1, 38-39", {0, 1, 38, 39}),
        ("-1", {39}),
        ("0 -1", {0, 39}),
        ("0,-1,", {0, 39}),
        ("1 - 3", {1, 2, 3}),
        ("1\u20133", {1, 2, 3}),
        ("1..3; 5 to 6", {1, 2, 3, 5, 6}),
        ("-3--1", {37, 38, 39}),
        ("37 - -1", {37, 38, 39}),
        ("\ufeff[0,\r\n\u22122]", {0, 38}),
        ("0\n-1", {0, 39}),
        ("\uff10\uff0c\uff12", {0, 2}),
        ("(0, 2)", {0, 2}),
        ("007", {7}),
    ],
)
def test_lists_are_read_as_people_type_them(text, blocks):
    assert BlockList.parse(text).resolve(40) == blocks


@pytest.mark.parametrize(
    ("text", "named"),
    [("0, two", "two"), ("1.5", "1.5"), ("5-2", "5-2"), ("-1--3", "-1--3"), ("3-", "3-"), ("1-2-3", "1-2-3"),
     ("0:4", "0:4"), ("0, (3)", r"\(3"), ("9" * 5000, "999")],
)  # fmt: skip
def test_a_bad_entry_is_named(text, named):
    with pytest.raises(ValueError, match=f'exact_blocks: .*"{named}'):
        BlockList.parse(text)


def test_blocks_that_the_model_lacks_are_known():
    assert BlockList.parse("0, 3-4, -4, -5, 1--3, 3--3").warnings(4) == [
        "exact_blocks names -5, 4, but the model has blocks 0 to 3.",
        'exact_blocks: the range "3--3" runs backwards in a model of 4 blocks, and is empty.',
    ]
    assert BlockList.parse("-9-999999").resolve(4) == {0, 1, 2, 3}
    assert "no blocks" in BlockList.parse("0").warnings(0)[0]


def test_the_summary_writes_lists_that_the_widget_reads():
    generator = random.Random(0)
    for _ in range(50):
        blocks = set(generator.sample(range(20), generator.randint(1, 20)))
        assert BlockList.parse(spans(blocks)).resolve(20) == blocks
