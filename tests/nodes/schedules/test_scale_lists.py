import random
from unittest import mock

import pytest

from int8_attention.nodes.schedules import scales
from int8_attention.nodes.schedules.schedule import parse_schedule


@pytest.mark.parametrize(
    "text",
    ["1, 0.5, 0.25", "1.0,0.5,0.25,", "1 .5 2.5e-1", "[1.0, 0.5, 0.25]", "(1., +0.5, 0.25)", "{1, 0.5, 0.25}",
     "\ufeff1\r\n0.5\r\n\r\n0.25\r\n", "1,0; 0,5; 0,25", "1;0,5;0,25;", "1.0; 0.5; 0.25", "1\t0.5\u00a00.25",
     '"1,0";"0,5";"0,25"', '["1", "0.5", "0.25"]', "[\n  1,\n  0.5,\n  0.25\n]", "1\uff0c0.5\uff0c0.25",
     "[[1], [0.5], [0.25]]", "```json\n[1, 0.5, 0.25]\n```\n"],
)  # fmt: skip
def test_lists_are_read_as_people_paste_them(text):
    assert parse_schedule(text).scales == (1, 0.5, 0.25)


def test_whole_numbers_need_no_spaces():
    assert parse_schedule("1,1,2").scales == (1, 1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[ ]", "is empty"),
        ("0,5", 'entry 1, "0,5", is ambiguous'),
        ("1,5", 'entry 1, "1,5", is ambiguous'),
        ("1\n1,5\n", 'entry 2, "1,5", is ambiguous'),
        ("1,05,1", "is ambiguous"),
        ("1,2,3; 4", 'entry 1, "1,2,3", is ambiguous'),
        ("1, 5; 0, 5", "is ambiguous"),
        (",0.5,1", "entry 1 is empty"),
        ("1,,0.5", "entry 2 is empty"),
        ("1,\r\n,0.5", "entry 2 is empty"),
        ("1; ;0,5", "entry 2 is empty"),
        ("1, nan", 'entry 2, "nan", is not finite'),
        ("1, 1, 1e999", 'entry 3, "1e999", is not finite'),
        ("1, 0", 'entry 2, "0", is not positive'),
        ("\u22120.5", 'entry 1, "-0.5", is not positive'),
        ("1e-60", "is outside"),
        ("1, 90%", 'entry 2, "90%", is not a number'),
        ("1_0", "is not a number"),
        ("0.9.8", "is not a number"),
        pytest.param("1" * 200_000 + "x", "is not a number", id="many digits"),
        pytest.param("1 " * 10_001, "entry 10,001 is over the limit of 10,000", id="too long"),
    ],
)
def test_a_bad_entry_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_schedule(text)


@pytest.mark.parametrize(
    "text",
    ["1. 1.0\n2. 0.9\n3. 0.8", "1) 1.0\r\n2) 0.9", "0\t1.0\n1\t0.9\n", "1,1.0\n2,0.9", "1;1,0\n2;0,9", "999 1\n750 0.9",
     "1.0 0.95\n0.75 0.9\n0.5 0.9", "[[1, 1.0], [2, 0.9], [3, 0.8]]", "1. 1.0 2. 0.9 3. 0.8", "1 1.0 0.9\n2 0.9 0.9",
     "[\n[1, 1.0],\n[5, 0.9],\n]", "[(1, 1.0), (5, 0.9)]", "1\t2\t3\n1.0\t0.9\t0.8", "1,1.0\n2,0.9\n3,"],
)  # fmt: skip
def test_numbering_and_columns_are_not_read_as_scales(text):
    with pytest.raises(ValueError, match="a numbered list or a table"):
        parse_schedule(text)


@pytest.mark.parametrize("text", ["1, 1,\n0.9, 0.9,\n0.8, 0.8", "[1.  1.  0.9\n 0.9 0.8 0.8]", "1 1 0.9 0.9\n0.8 0.8"])
def test_a_wrapped_list_is_no_table(text):
    assert parse_schedule(text).scales == (1, 1, 0.9, 0.9, 0.8, 0.8)


@pytest.mark.parametrize("entry", ["1.0, ", "1\n", "0,5; ", "[1, 0.5], ", "x ", ","])
def test_a_list_over_the_limit_is_not_read_to_its_end(entry, monkeypatch):
    pattern = mock.Mock(wraps=scales.DECIMAL_COMMA)
    monkeypatch.setattr(scales, "DECIMAL_COMMA", pattern)
    monkeypatch.setattr(scales, "MAX_ENTRIES", 100)
    with pytest.raises(ValueError, match="over the limit"):
        parse_schedule(entry * 1000 + "1")
    assert 0 < pattern.fullmatch.call_count < 300


def test_any_list_survives_any_separator():
    generator = random.Random(0)
    for count in (1, 2, 3, 50, 10_000):
        scales = tuple(10 ** generator.uniform(-6, 2) for _ in range(count))
        for separator in (",", ", ", " ", "\r\n", ";"):
            assert parse_schedule(separator.join(map(repr, scales))).scales == scales
        assert parse_schedule("".join(f"{scale!r};" for scale in scales).replace(".", ",")).scales == scales
