"""The quality command, on a random model and a tiny grid, with the reference for our kernel."""

import json
import sys
import types

import pytest
import torch

pytest.importorskip("safetensors")

from int8_attention import kernel
from int8_attention.bench import peers
from int8_attention.bench.cli import main
from int8_attention.bench.quality import command, entrants, footage, training, weights
from int8_attention.bench.quality.entrants import STOCK, Entrant
from int8_attention.bench.quality.judge import Judge
from int8_attention.bench.quality.model import LAYERS, Grid, SmallWan
from int8_attention.bench.quality.scores import MAX_PSNR

TINY = ["--grid", "2", "3", "4", "--steps", "2", "--seeds", "1"]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = SmallWan().requires_grad_(False)
    model.to_pixels.normal_(std=0.03)
    return model


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    weights.save(model, path)
    return path


def judged(model, *field, seeds=(0,), steps=2):
    judge = Judge(model, Grid(2, 2, 3), seeds, steps)
    return [judge.score(entrant) for entrant in (STOCK, *field)][1:]


def biased(gain):
    def attention(q, k, v, seed):
        mean = v.float().mean(2, keepdim=True)
        return mean + (1 + gain) * (STOCK.attention(q, k, v, seed)[0] - mean), None

    return Entrant(f"gain {gain}", "dense", attention)


def test_gain_is_the_planted_bias_and_psnr_falls_with_it(model):
    same, slight, strong = (score.figures for score in judged(model, *map(biased, (0, 0.02, 0.2)), seeds=range(5)))
    assert (slight.gain, strong.gain) == pytest.approx((0.02, 0.2), rel=0.05)
    assert len(strong.psnr) == 5 and MAX_PSNR >= same.median_psnr > slight.median_psnr > strong.median_psnr + 10


def test_sparse_variants_share_an_accurate_warm_up_and_draw_anew_in_each_call(model, monkeypatch):
    dense, sparse = [], []

    def exact(seen, density):
        def attention(q, k, v, **options):
            seen.append(options)
            out = STOCK.attention(q, k, v, 0)[0]
            return (out, torch.full(q.shape[:2], density)) if density else out

        return attention

    monkeypatch.setattr(kernel, "attention", exact(dense, None))
    monkeypatch.setattr(kernel, "sparse_attention", exact(sparse, 0.25))
    scores = judged(model, *entrants.ours(["balanced@sm_89", "aggressive@sm_89"], reference=False), steps=6)
    assert dense == [{"precision": "accurate", "target": "sm_89"}] * (2 * LAYERS + 1)  # one call is not timed
    for name, score in zip(("balanced", "aggressive"), scores, strict=True):
        seeds = {call["seed"] for call in sparse if call["tolerance"] == kernel.TOLERANCES[name]}
        assert len(seeds) == 4 * LAYERS
        assert score.figures.density == 0.25 and score.figures.all_ms > score.figures.late_ms > 0


def test_a_kernel_that_fails_costs_only_its_own_row(model):
    spoiled = Entrant("spoiled", "dense", lambda q, k, v, seed: (q * torch.nan, None))
    crashing = Entrant("crashing", "dense", lambda *_: 1 / 0)
    details = [score.detail for score in judged(model, spoiled, crashing, biased(0.1))]
    assert details == ["its videos are not finite", "division by zero", ""]


def test_the_command_with_the_reference_claims_no_time(file, tmp_path, capsys):
    arguments = ["quality", "--weights", str(file), "--engine", "reference", *TINY, "--output", str(tmp_path)]
    assert main([*arguments, "--peers"]) == 0
    rows = json.loads((tmp_path / "quality.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["sdpa", *(f"int8-{name}" for name in command.VARIANTS)]
    assert all(30 < row["figures"]["psnr"][0] < MAX_PSNR for row in rows[1:])
    printed = capsys.readouterr().out
    assert "Gain" in printed and "Speed-up" not in printed and not (tmp_path / "quality.png").exists()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_timed_run_has_sparse_peers_a_figure_and_a_report_from_its_json(file, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    options = []

    def sol_attn(q, k, v, **given):
        options.append(given)
        return 1.1 * peers.SDPA.attention(*(t.transpose(1, 2) for t in (q, k, v)), False).transpose(1, 2)

    kitchen = types.SimpleNamespace(sol_attn=sol_attn, sol_attn_is_available=lambda *_: True)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setitem(sys.modules, "sageattention", None)
    monkeypatch.setattr(command, "_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(kernel, "attention", kernel.reference_attention)
    chosen = ["--variants", "fast", "--peers", "sol", "sage"]
    assert main(["quality", "--weights", str(file), *TINY, *chosen, "--output", str(tmp_path)]) == 0
    assert options == [{"tau": 1.3, "token_aug": 256}] * (LAYERS + 1)  # the first step is stock's
    assert "sage is absent" in capsys.readouterr().out
    assert main(["report", str(tmp_path / "quality.json"), "--output", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again" / "quality.md").read_text() == (tmp_path / "quality.md").read_text()
    assert (tmp_path / "again" / "quality.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_every_variant_is_timed_and_scored_on_a_gpu(file, tmp_path):
    size = ["--grid", "4", "16", "16", "--steps", "2", "--seeds", "1"]
    assert main(["quality", "--weights", str(file), *size, "--peers", "--output", str(tmp_path)]) == 0
    _, *ours = json.loads((tmp_path / "quality.json").read_text())["rows"]
    assert [row["figures"]["density"] is not None for row in ours] == [False, False, True, True]
    assert all(row["figures"]["late_ms"] > 0 and row["figures"]["psnr"][0] > 30 for row in ours)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--weights", __file__], "does not hold the small video model"),
        (["--weights", "missing.safetensors"], "missing.safetensors"),
        (["--variants", "sparse"], "fast, accurate, balanced, aggressive"),
        (["--steps", "1"], "at least 2"),
        (["--first-seed", "-1"], "--first-seed is -1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["quality", "--engine", "reference", *arguments])
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_it_trains_once_and_then_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(footage, "photographs", lambda: torch.rand(2, 3, 32, 32) - 0.5)
    monkeypatch.setattr(training, "LESSONS", ((2, Grid(2, 2, 2)),) * 3)
    monkeypatch.setattr(training, "_orthogonalized", torch.sign)  # seconds a step on a CPU
    arguments = ["quality", "--engine", "reference", *TINY, "--variants", "fast", "--peers", "--train-seconds", "1"]
    for folder, trains in (("first", True), ("second", False)):
        assert main([*arguments, "--output", folder]) == 0
        assert ("Training" in capsys.readouterr().out) == trains
    assert weights.load(command.TRAINED).head.head.weight.any()


def test_the_optimizers_updates_are_nearly_orthogonal():
    stretched = torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.5, 16)
    singular = torch.linalg.svdvals(training._orthogonalized(stretched))
    assert singular.min() > 0.6 and singular.max() < 1.3
