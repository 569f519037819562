import json
import os
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from int8_attention.nodes.schedules import store
from int8_attention.nodes.schedules.profile import MAX_BYTES, Level, ModelId, Profile
from int8_attention.nodes.schedules.schedule import parse_schedule

VERSION_1 = """{"format": "int8-attention-profile", "version": 1,
 "model": {"family": "Flux", "blocks": 2, "width": 256}, "error_budget": 0.03,
 "levels": [{"sigma": 1.0, "scales": [1, 0.9], "precisions": ["fast", "accurate"], "errors": [0.01, 0.04]},
            {"sigma": 0.5, "scales": [1, 1], "precisions": ["stock", "fast"], "errors": [0.2, null]}]}"""
PROFILE = Profile(
    ModelId("Flux", 2, 256),
    0.03,
    (Level(1.0, (1, 0.9), ("fast", "accurate"), (0.01, 0.04)), Level(0.5, (1, 1), ("stock", "fast"), (0.2, None))),
)


def load(tmp_path, content):
    (tmp_path / store.FOLDER).mkdir(exist_ok=True)
    (tmp_path / store.FOLDER / "p.json").write_bytes(content)
    return store.load({"input": tmp_path}, "input/p.json")


def test_version_1_is_read_whole():
    assert parse_schedule("\ufeff\r\n" + VERSION_1) == PROFILE
    assert parse_schedule(PROFILE.to_json()) == PROFILE


@pytest.mark.parametrize(("letter", "fitting"), [("a", 40), ("模", 40), ("🎬", 20)])
def test_a_name_is_cut_to_fit_windows_longest_path(tmp_path, monkeypatch, letter, fitting):
    monkeypatch.setattr(store, "MAX_PATH", len(str(tmp_path / store.FOLDER / "_00001.json")) + 40)
    saved = [store.save(PROFILE, tmp_path, letter * 60).name for _ in range(2)]
    assert saved == [f"{letter * fitting}_0000{number}.json" for number in (1, 2)]


def test_version_2_adds_weights_and_gains():
    stored = json.loads(VERSION_1) | {"version": 2, "weights": ["0badf00d"]}
    for level in stored["levels"]:
        level["gains"] = [0.001, None]
    assert json.loads(parse_schedule(json.dumps(stored)).to_json()) == stored


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_loads(tmp_path, encoding):
    assert load(tmp_path, VERSION_1.replace("\n", "\r\n").encode(encoding)) == PROFILE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "from a newer INT8 Attention"),
        ('"version": 1', '"version": "1"', 'damaged: version is "1", not a whole number'),
        ('"version": 1', '"version": 2, "weights": [1]', "damaged: weights.0. is 1"),
        ('"sigma": 1.0', '"gains": [0], "sigma": 1.0', "differ in length"),
        ('"version": 1,', "", "damaged: version is missing"),
        ("int8-attention-profile", "workflow", "not an INT8 Attention profile"),
        ("null]}]}", "", "damaged: it is not valid JSON"),
        ("[1, 0.9]", "[1, NaN]", r"damaged: levels\[0\].scales\[1\] is NaN"),
        ("[1, 0.9]", "[1, 0]", r"damaged: levels\[0\].scales\[1\] is 0"),
        ("[1, 0.9]", "[true, 1]", "is true, not a finite number"),
        ("[1, 0.9]", "[1]", "differ in length"),
        ('"stock"', '["stock"]', r"damaged: levels\[1\].precisions\[0\]"),
        ('"stock"', '"exact"', r'precisions\[0\] is "exact", not one of fast, accurate, stock'),
        ('"blocks": 2', '"blocks": "2"', "damaged: model.blocks"),
        ('"levels": [', '"levels": [], "other": [', "levels is empty"),
        ('"sigma": 0.5', '"sigma": -1', "sigma is -1, which is out of range"),
        pytest.param("0.03", "[" * 100_000, "damaged", id="nested"),
        pytest.param("0.03", "0.03" + " " * MAX_BYTES, "too large", id="oversized"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f'"input/p.json" .*{message}'):
        load(tmp_path, VERSION_1.replace(old, new).encode())


def test_saving_never_overwrites(tmp_path):
    names = [store.save(PROFILE, tmp_path, "wan2.2 gr\u00f6\u00df").name for _ in range(2)]
    assert names == ["wan2.2 gr\u00f6\u00df_00001.json", "wan2.2 gr\u00f6\u00df_00002.json"]
    assert store.load({"output": tmp_path}, f"output/{names[1]}") == PROFILE


def test_two_that_save_at_once_under_one_name_keep_both_files(tmp_path, monkeypatch):
    both, replace = threading.Barrier(2, timeout=30), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (both.wait(), replace(*paths))[1])
    with ThreadPoolExecutor(2) as pool:
        paths = list(pool.map(lambda _: store.save(PROFILE, tmp_path, "p"), range(2)))
    assert sorted(paths) == sorted((tmp_path / store.FOLDER).iterdir())
    assert [Profile.from_json(path.read_bytes()) for path in paths] == [PROFILE] * 2


@pytest.mark.parametrize(
    "name", ["\u0939\u093f\u0902\u0926\u0940", "\u0e19\u0e49\u0e33", "cafe\u0301", "aux", "a, b [2]"]
)
def test_names_in_any_script(tmp_path, name):
    assert store.save(PROFILE, tmp_path, name).name == f"{unicodedata.normalize('NFC', name)}_00001.json"


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.save(PROFILE, tmp_path, "p")
    assert list((tmp_path / store.FOLDER).iterdir()) == []


@pytest.mark.parametrize("name", ["../p", "..\\p", "sub/p", "C:p", "", "..", "aux.v2", "COM1 .a", "a\nb", "x" * 300])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(ValueError, match="cannot be a file name"):
        store.save(PROFILE, tmp_path / "output", name)
    assert list(tmp_path.iterdir()) == []


def test_only_listed_files_are_loaded(tmp_path):
    load(tmp_path, VERSION_1.encode())
    (tmp_path / "p.json").write_text(VERSION_1)
    for name in ("input/../p.json", str(tmp_path / "p.json")):
        with pytest.raises(ValueError, match="There is no profile"):
            store.load({"input": tmp_path}, name)
