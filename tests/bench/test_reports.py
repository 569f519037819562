"""Tables, JSON and figures, from made-up measurements whose derived figures are known."""

import json
import sys

import pytest

from int8_attention import bench
from int8_attention.bench import tables
from int8_attention.bench.cli import main
from int8_attention.bench.results import Cell, Errors, FirstCall, Results, Row, Timing
from int8_attention.bench.shapes import Shape
from int8_attention.bench.stored import rebuild
from int8_attention.bench.text_table import markdown_table, text_table


def timed(name, kind, milliseconds, **more):
    errors = Errors(0.004, 0.0003, 0.001, 0.9999, 0.0123, 0.02, 0.0007)
    return Cell(name, kind, "PASS", "", errors, Timing.of([milliseconds] * 3, [10, 20, 90]), 3_000_000, **more)


@pytest.fixture
def results():
    cells = [
        timed("int8-fast", "ours", 0.01, stages_ms={"quantize": 0.002, "attention": 0.007}, unfused_ms=1.5),
        Cell("int8-accurate", "ours", "FAIL", "the result is not finite"),
        timed("sdpa", "dense", 0.04),
        timed("flash3", "dense", 0.02),
        timed("sparse", "approximate", 0.001),
    ]
    rows = [Row(Shape("model", 1, 10, 1000, 1000, 100), "bf16", cells)]
    first_calls = [FirstCall("int8-fast", "sm_89 mma.sync", True, 2.5)]
    return Results({"card": "A card", "torch": "2"}, "sdpa", {"sage": "not found"}, [], first_calls, rows)


@pytest.fixture
def stored(results, tmp_path):
    (tmp_path / "results.json").write_text(results.to_json())
    return tmp_path / "results.json"


def test_timing_statistics():
    timing = Timing.of([1.0, 2.0, 3.0, 4.0, 10.0], [5.0, 7.0, 100.0])
    assert (timing.mean_ms, timing.p50_ms, timing.host_us) == (4, 3, 7)
    assert (timing.p95_ms, timing.deviation_ms) == pytest.approx((8.8, 10**0.5))


def test_a_shapes_table(results):
    table = tables.shape_table(results.rows[0], "sdpa", tables.TERMINAL)
    assert table.rows[0] == ["int8-fast", "0.010", "400", "4.00x", "20", "1.50", "1.23%", "0.07%", "PASS"]
    assert table.rows[1] == ["int8-accurate", *"-------", "FAIL"]
    assert table.highlight == [0, 1]


def test_the_overview(results):
    speed_ups, throughput, stages, first_calls = tables.overview(results)
    assert speed_ups.rows == [["model bf16", "flash3", "2.00x", "FAIL"]]
    assert throughput.rows == [["model bf16", "400", "FAIL", "100", "200", "4000"]]
    assert stages.rows == [["model bf16", "int8-fast", "-", "0.002", "0.007", "0.010", "1.500"]]
    assert first_calls.rows == [["int8-fast", "sm_89 mma.sync", "cold", "2.50"]]


def test_markdown_gives_the_verdict_and_explains_each_gap(results):
    report = tables.markdown(results)
    assert "**FAIL** on A card | torch 2" in report
    assert "- sage is absent: not found\n- int8-accurate on model bf16: the result is not finite" in report


def test_text_and_markdown_tables():
    table = {"columns": ["", "ms"], "rows": [["a|b", "1"], ["c", "100"]]}
    assert text_table(**table) == "      ms\na|b    1\nc    100"
    assert markdown_table(**table) == "|  | ms |\n| :-- | --: |\n| a\\|b | 1 |\n| c | 100 |"


def test_a_tuple_is_read_from_a_list():
    assert repr(rebuild(tuple[float | None, ...], [1, None], "gains")) == "(1.0, None)"
    with pytest.raises(ValueError, match=r"gains\[1\] is true, not a finite number"):
        rebuild(tuple[float, ...], [1, True], "gains")


def test_json_round_trip(results):
    assert Results.from_json(results.to_json()) == results


def test_report_writes_markdown_and_figures_from_json_alone(results, stored, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["report", str(stored), "--output", str(tmp_path / "new")]) == 0
    assert (tmp_path / "new" / "report.md").read_text() == tables.markdown(results)
    for name in ("throughput", "latency", "speed-error", "memory"):
        assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_report_without_matplotlib_still_writes_markdown(stored, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "int8_attention.bench.figures", None)
    monkeypatch.delattr(bench, "figures", raising=False)
    assert main(["report", str(stored)]) == 0
    assert stored.with_name("report.md").exists()
    assert "Figures need matplotlib" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: "[]", "is not a file of benchmark results"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2, and this one reads 1"),
        (lambda text: text.replace("p50_ms", "p51_ms"), "damaged: rows[0].cells[0].timing.p50_ms is missing"),
        (lambda text: text.replace('"p50_ms": 0.04', '"p50_ms": null'), "cells[2].timing.p50_ms is null, not a finite"),
        (lambda text: text.replace('"p50_ms": 0.04', '"p50_ms": NaN'), "p50_ms is NaN, not a finite number"),
        (lambda text: text.replace('"p50_ms": 0.04', '"p50_ms": 0'), "a time that is not positive"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), 'version is "1", not a whole number'),
        (lambda text: text.replace('"version": 1', '"version": 0'), "damaged: version is 0"),
        (lambda text: text.replace('"version": 1,', ""), "damaged: version is missing"),
        (lambda text: text.replace('"card"', '"cart"'), "machine.card is missing"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(stored, capsys, damage, cause):
    stored.write_text(damage(stored.read_text()))
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(stored)])
    assert cause in capsys.readouterr().err
