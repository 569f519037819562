import dataclasses
import io
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from int8_attention import kernel
from int8_attention.bench import output, sources
from int8_attention.bench.cli import main
from int8_attention.bench.results import Verdict

SMALL, LARGER = "1x2x64x32", "1x2x96x32"


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs the command as on a machine without a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda *arguments: main(["benchmark", *arguments, "--output", str(tmp_path)])


def stored(folder):
    return output.read(folder / "results.json")


def test_without_a_gpu_it_gives_the_references_error_and_no_speed(benchmark, tmp_path, capsys):
    assert benchmark("1x40x64x32") == 0
    (row,) = stored(tmp_path).rows
    assert [(cell.name, cell.timing) for cell in row.cells] == [
        ("int8-fast", None),
        ("int8-accurate", None),
        ("sdpa", None),
    ]
    fast, accurate, sdpa = (cell.errors.relative_l2 for cell in row.cells)
    assert 0.03 > fast > accurate > sdpa
    printed = capsys.readouterr().out
    assert "No supported GPU" in printed and f"{fast:.2%}" in printed and printed.endswith("PASS\n")


def test_sweep_and_dtypes(benchmark, tmp_path):
    benchmark(SMALL, "--sweep", "16", "32", "--dtype", "fp16", "bf16", "--variants", "fast")
    cases = [(row.dtype, row.shape.keys) for row in stored(tmp_path).rows]
    assert cases == [(dtype, keys) for dtype in ("fp16", "bf16") for keys in (64, 16, 32)]


def test_a_wrong_result_gives_a_non_zero_exit(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(kernel, "reference_attention", lambda q, *_, **__: q)
    assert benchmark(SMALL) == 1
    assert capsys.readouterr().out.endswith("FAIL\n")


def test_finished_rows_survive_an_interrupt(benchmark, tmp_path, monkeypatch):
    reference = kernel.reference_attention

    def interrupted(q, *rest, **options):
        if q.shape[2] == 96:
            assert len(stored(tmp_path).rows) == 1, "a killed process would have lost the first row"
            raise KeyboardInterrupt
        return reference(q, *rest, **options)

    monkeypatch.setattr(kernel, "reference_attention", interrupted)
    assert benchmark(SMALL, LARGER) == 130
    report = (tmp_path / "report.md").read_text()
    assert SMALL in report and "interrupted" in report and LARGER not in report


def test_a_second_run_adds_to_the_folder_and_outdates_its_verdict(benchmark, tmp_path):
    benchmark(SMALL)
    judged = dataclasses.replace(stored(tmp_path), verdict=Verdict("faster", "INT8 is faster", []))
    (tmp_path / "results.json").write_text(judged.to_json())
    benchmark(LARGER)
    assert stored(tmp_path).verdict is None
    assert [row.shape.name for row in stored(tmp_path).rows] == [SMALL, LARGER]


@pytest.fixture
def during_larger(monkeypatch):
    """Has an action run once, when the benchmark has reached LARGER."""
    reference, actions = kernel.reference_attention, []

    def attention(q, *rest, **options):
        if q.shape[2] == 96 and actions:
            actions.pop()()
        return reference(q, *rest, **options)

    monkeypatch.setattr(kernel, "reference_attention", attention)
    return actions.append


@pytest.fixture
def hold_open(monkeypatch):
    """Opens a file as a viewer would. Elsewhere than on Windows, its refusal to replace that file is imitated."""
    replace, held = Path.replace, {}

    def refusing(source, target):
        if target in held and not held[target].closed:
            raise PermissionError("Access is denied")
        return replace(source, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refusing)
    return lambda path: held.setdefault(path, path.open())


def names(results):
    return [row.shape.name for row in results.rows]


def test_two_runs_at_once_keep_each_others_rows(benchmark, during_larger, tmp_path):
    during_larger(lambda: benchmark("1x1x32x32"))
    benchmark(SMALL, LARGER)
    assert names(stored(tmp_path)) == [SMALL, "1x1x32x32", LARGER]
    assert "1x1x32x32" in (tmp_path / "report.md").read_text()


def test_a_file_that_was_open_for_a_while_catches_up(benchmark, during_larger, hold_open, tmp_path):
    benchmark("1x1x32x32")
    during_larger(hold_open(tmp_path / "results.json").close)
    assert benchmark(SMALL, LARGER) == 0
    assert names(stored(tmp_path)) == ["1x1x32x32", SMALL, LARGER]
    assert [path.name for path in tmp_path.glob("results*")] == ["results.json"]


@pytest.mark.parametrize("held", ["results.json", "results.json.lock"])
def test_a_file_that_stays_in_use_gets_another_beside_it(benchmark, hold_open, tmp_path, capsys, held):
    benchmark(SMALL)
    (tmp_path / held).touch()
    with hold_open(tmp_path / held):
        assert benchmark(LARGER) == 0
    (spare,) = tmp_path.glob("results-*.json")
    assert (names(stored(tmp_path)), names(output.read(spare))) == ([SMALL], [LARGER])
    assert f"saved in {spare}" in capsys.readouterr().out and (tmp_path / held).exists()


def test_a_path_outside_the_code_page_of_redirected_output(benchmark, tmp_path, monkeypatch):
    benchmark(SMALL)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["report", str(tmp_path / "results.json"), "--output", str(tmp_path / "Łukasz")]) == 0
    assert rb"\u0141ukasz" in sys.stdout.buffer.getvalue()


def test_results_of_another_card_are_left_alone(benchmark, tmp_path, capsys):
    benchmark(SMALL)
    other = json.loads((tmp_path / "results.json").read_text())
    other["machine"]["card"] = "another"
    (tmp_path / "results.json").write_text(json.dumps(other))
    with pytest.raises(SystemExit, match="2"):
        benchmark(LARGER)
    assert "another card" in capsys.readouterr().err
    assert json.loads((tmp_path / "results.json").read_text()) == other


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["flax"], "Unknown shape 'flax'"),
        (["--variants", "fast@sm_10"], "Unknown variant 'fast@sm_10'"),
        (["--rounds", "0"], "'0' is not a whole number of at least 1"),
        (["--peers", "saga"], "invalid choice"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(benchmark, tmp_path, capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        benchmark(*arguments)
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "revision", "version"), [("owner/name", None, 1), ("owner/name@abc123", "abc123", None)]
)
def test_a_hub_id_goes_to_kernels(monkeypatch, source, revision, version):
    monkeypatch.setitem(sys.modules, "kernels", types.SimpleNamespace(get_kernel=lambda name, **rest: (name, rest)))
    expected = {"revision": revision, "version": version, "trust_remote_code": False}
    assert sources.load_kernel(source, False) == ("owner/name", expected)


def test_it_runs_from_a_source_tree_with_nothing_installed(tmp_path):
    command = [sys.executable, Path(sources.__file__).parent, "benchmark", SMALL, "--peers", "--rounds", "1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (folder,) = (tmp_path / "benchmark-results").iterdir()
    assert stored(folder).rows[0].cells[0].status == "PASS"


@pytest.mark.gpu
def test_every_figure_is_measured_on_a_gpu(tmp_path):
    arguments = ["smoke", "--variants", "fast", "--peers", "sdpa-efficient", "--dtype", "fp16", "--rounds", "3"]
    assert main(["benchmark", *arguments, "--output", str(tmp_path)]) == 0
    results = stored(tmp_path)
    (row,) = results.rows
    for cell in row.cells:
        assert (cell.status, cell.detail, len(cell.timing.samples_ms)) == ("PASS", "", 3)
        assert cell.peak_bytes >= row.shape.query_bytes
    assert row.cells[0].stages_ms["attention"] > 0 and row.cells[0].unfused_ms > 0
    assert [call.path for call in results.first_calls] == [kernel.kernel_name(torch.device("cuda", 0))]
    assert results.machine["driver"]
