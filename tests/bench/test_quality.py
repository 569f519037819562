"""The quality command, on a random model and a tiny grid, with the reference for our kernel."""

import functools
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
from int8_attention.bench.quality.prompted import CFG, WORDS, Prompted
from int8_attention.bench.quality.scores import MAX_PSNR, Figures, Score, Scores
from int8_attention.bench.quality.video import LAYERS, Grid

TINY = ["--grid", "2", "3", "4", "--steps", "2", "--seeds", "1"]


@pytest.fixture(scope="module")
def file(small_wan, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    weights.save(small_wan, path)
    return path


@pytest.fixture(scope="module")
def prompted():
    torch.manual_seed(0)
    model = Prompted(torch.randint(256, (2, 3, 200, 200), dtype=torch.uint8)).requires_grad_(False)
    model.to_pixels.normal_(std=0.01), model.from_pixels.normal_()
    return model


def judged(model, *field, seeds=(0,), steps=2, dropped=0):
    judge = Judge(model, Grid(2, 2, 3), seeds, steps, dropped)
    return [judge.score(entrant) for entrant in (STOCK, *field)][1:]


def biased(gain):
    def attention(q, k, v, place):
        mean = v.float().mean(2, keepdim=True)
        return mean + (1 + gain) * (STOCK.attention(q, k, v, place)[0] - mean), None

    return Entrant(f"gain {gain}", "dense", attention)


def test_gain_is_the_planted_bias_and_psnr_falls_with_it(small_wan):
    same, slight, strong = (score.figures for score in judged(small_wan, *map(biased, (0, 0.02, 0.2)), seeds=range(5)))
    assert (slight.gain, strong.gain) == pytest.approx((0.02, 0.2), rel=0.05)
    assert len(strong.psnr) == 5 and MAX_PSNR >= same.median_psnr > slight.median_psnr > strong.median_psnr + 10


def test_our_sparse_variants_grade_the_tolerance_and_both_prompts_keep_a_layers_seed(prompted, monkeypatch):
    calls = []

    def sparse(q, k, v, **options):
        calls.append((options["step"], options["tolerance"], options["seed"], q.shape[2]))
        return STOCK.attention(q, k, v, None)[0], torch.full(q.shape[:2], 0.1 + 0.2 * options["step"])

    monkeypatch.setattr(kernel, "sparse_attention", sparse)
    (score,) = judged(prompted, *entrants.ours(["balanced"], reference=False), seeds=[5], steps=2, dropped=100)
    assert set(calls) == {
        (step, kernel.tolerance_at("balanced", step / 2, (step + 1) / 2), 5 * LAYERS + layer, words + 3 * 2 * 3)
        for step in range(2)
        for layer in range(LAYERS)
        for words in (WORDS, WORDS - 100)
    }
    assert score.sparse and score.figures.density == pytest.approx(0.2)
    assert score.figures.all_ms > score.figures.late_ms > 0


def test_guidance_pulls_away_from_the_empty_prompt_on_the_seeds_own_scene(prompted):
    def attend(q, k, v, _):
        return STOCK.attention(q, k, v, None)[0]

    grid, sigma = Grid(1, 2, 2), torch.tensor([0.7])
    latent = grid.noise(0)[None]
    reference, facts = prompted.scenes(1, Grid(0, 2, 2), torch.Generator().manual_seed(3))
    velocity = functools.partial(prompted, latent, sigma, attend, reference)
    told = velocity(facts)
    for dropped in (0, 90):
        empty = velocity(0 * facts, dropped)
        guided = prompted.predictor([3], grid, dropped)(latent, sigma, attend)
        assert (guided - told - (CFG - 1) * (told - empty)).norm() < 0.2 * (told - empty).norm()


def test_the_weights_say_which_model_is_judged(prompted, tmp_path, capsys):
    path = tmp_path / "prompted.safetensors"
    weights.save(prompted, path)
    assert torch.equal(weights.load(path).photos, prompted.photos)
    arguments = ["quality", "--weights", str(path), "--engine", "reference", *TINY, "--variants", "balanced", "--peers"]
    assert main([*arguments, "--dropped", "90", "--output", str(tmp_path)]) == 0
    scores = Scores.from_json((tmp_path / "quality.json").read_bytes())
    assert scores.title == "Small prompted video model, 2x3x4 tokens, 2 steps, 1 seeds, empty prompt 90 tokens shorter"
    assert 30 < scores.rows[1].figures.median_psnr < MAX_PSNR and "first fifth" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--model", "wan", "--output", str(tmp_path / "other")])
    assert "the weights are those of prompted" in capsys.readouterr().err


def test_results_of_version_1_say_that_ours_had_a_warm_up():
    figures = Figures(2, 1, 0, 0, 0, 0.5, [40])
    rows = [Score("sdpa", "dense", False, figures), Score("int8-balanced", "ours", True, figures)]
    stored = json.loads(Scores({"card": "A card"}, "", [1, 1, 1], 5, [0], True, rows=rows).to_json()) | {"version": 1}
    for added in ("model", "dropped", "our_warm_up"):
        del stored[added]
    scores = Scores.from_json(json.dumps(stored))
    assert scores.title.startswith("Small video model") and "first fifth of the steps dense" in scores.notes()[0]


def test_a_kernel_that_fails_costs_only_its_own_row(small_wan):
    spoiled = Entrant("spoiled", "dense", lambda q, k, v, place: (q * torch.nan, None))
    crashing = Entrant("crashing", "dense", lambda *_: 1 / 0)
    details = [score.detail for score in judged(small_wan, spoiled, crashing, biased(0.1))]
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
@pytest.mark.parametrize(("name", "dropped"), [("small_wan", "0"), ("prompted", "90")])
def test_every_variant_is_timed_and_scored_on_a_gpu(name, dropped, request, tmp_path):
    weights.save(request.getfixturevalue(name), file := tmp_path / "model.safetensors")
    size = ["--grid", "4", "16", "16", "--steps", "2", "--seeds", "1", "--dropped", dropped]
    assert main(["quality", "--weights", str(file), *size, "--peers", "--output", str(tmp_path)]) == 0
    _, *ours = json.loads((tmp_path / "quality.json").read_text())["rows"]
    assert [row["figures"]["density"] is not None for row in ours] == [False, False, True, True]
    assert all(row["figures"]["late_ms"] > 0 and row["figures"]["psnr"][0] > 30 for row in ours)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--weights", __file__], "does not hold a small video model"),
        (["--weights", "missing.safetensors"], "missing.safetensors"),
        (["--variants", "sparse"], "fast, accurate, balanced, aggressive"),
        (["--steps", "1"], "at least 2"),
        (["--dropped", "90"], "--dropped needs --model prompted"),
        (["--model", "prompted", "--dropped", "129"], "from 0 to the prompt's 128 tokens"),
        (["--first-seed", "-1"], "--first-seed is -1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["quality", "--engine", "reference", *arguments])
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", command.TRAINED)
def test_it_trains_once_and_then_loads(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(footage, "photographs", lambda: torch.rand(2, 3, 32, 32) - 0.5)
    monkeypatch.setattr(training, "LESSONS", ((2, Grid(2, 2, 2)),) * 3)
    monkeypatch.setattr(training, "FITTED", (8, Grid(2, 2, 2)))
    monkeypatch.setattr(training, "_orthogonalized", torch.sign)  # seconds a step on a CPU
    monkeypatch.setattr(torch, "autocast", functools.partial(torch.autocast, enabled=False))  # likewise
    arguments = ["quality", "--engine", "reference", *TINY, "--variants", "fast", "--peers", "--train-seconds", "1"]
    for folder, trains in (("first", True), ("second", False)):
        assert main([*arguments, "--model", name, "--output", folder]) == 0
        assert ("Training" in capsys.readouterr().out) == trains
    trained = weights.load(command.TRAINED[name])
    assert trained.name == name and all(
        parameter.any() for parameter in trained.head.parameters() if parameter.ndim < 3
    )


def test_a_copy_without_the_trainer_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, training.__name__, None)
    with pytest.raises(SystemExit, match="2"):
        main(["quality", "--engine", "reference"])
    assert "has no trainer. Give --weights" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_optimizers_updates_are_nearly_orthogonal():
    stretched = torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.5, 16)
    singular = torch.linalg.svdvals(training._orthogonalized(stretched))
    assert singular.min() > 0.6 and singular.max() < 1.3
