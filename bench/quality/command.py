"""`int8-attention quality`: from arguments to a table, a figure and an exit code."""

import argparse
import functools
import hashlib
import time
from pathlib import Path

import torch

from ... import kernel
from .. import peers, tables
from ..machine import describe_machine
from ..saving import replace_text, save_at_end, save_so_far
from ..terminal import INTERRUPTED, choose_card, clear_progress, count, show_progress
from ..trial import DeviceLost
from . import entrants
from .judge import Judge
from .model import SmallWan
from .prompted import WORDS, Prompted
from .scores import Scores
from .video import Grid, VideoModel

RESULTS = Path("benchmark-results")
TRAINED = {
    SmallWan.name: RESULTS / "small-video-model.safetensors",
    Prompted.name: RESULTS / "prompted-video-model.safetensors",
}
SCORES_FILE = "quality.json"
VARIANTS = ["fast", "accurate", "balanced", "aggressive"]
MAX_SEED = 2**32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=TRAINED, help=f"default: the one in --weights, or else {SmallWan.name}")
    add("--weights", type=Path, metavar="FILE", help=f"default: the model's in {RESULTS}, trained if it is not there")
    add("--train-seconds", type=count, default=300, metavar="N", help="default: %(default)s")
    add("--variants", nargs="+", default=VARIANTS, metavar="NAME", help=f"{', '.join(VARIANTS)}, or as in fast@sm_89")
    add("--peers", nargs="*", choices=entrants.PEERS, metavar="NAME", help=", ".join(entrants.PEERS))
    add("--grid", nargs=3, type=count, metavar=("FRAMES", "ROWS", "COLUMNS"), help="in tokens (default: Wan's at 480p)")
    add("--steps", type=count, default=20, help="default: %(default)s")
    add("--dropped", type=int, default=0, metavar="TOKENS", help="make the prompted model's empty prompt shorter")
    add("--seeds", type=count, default=12, help="how many videos each kernel samples (default: %(default)s)")
    add("--first-seed", type=int, default=0, metavar="SEED", help="default: 0")
    add("--engine", choices=("auto", "reference"), default="auto", help="reference needs no GPU, and times nothing")
    add("--device", type=int, default=0, help="index of the GPU (default: 0)")
    add("--output", type=Path, metavar="FOLDER", help="default: a new folder")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 2:
        raise ValueError("--steps must be at least 2, since the first is the sparse peers' warm-up.")
    if not 0 <= arguments.dropped <= WORDS:
        raise ValueError(f"--dropped is {arguments.dropped}, and must be from 0 to the prompt's {WORDS} tokens.")
    if not 0 <= arguments.first_seed < MAX_SEED:
        raise ValueError(f"--first-seed is {arguments.first_seed}, and must be from 0 to {MAX_SEED - 1}.")
    reference = arguments.engine == "reference"
    ours, device = entrants.ours(arguments.variants, reference), _device(arguments.device, reference)
    folder = arguments.output or RESULTS / time.strftime("%Y%m%d-%H%M%S")
    if (folder / SCORES_FILE).exists():
        raise ValueError(f"{folder} already holds a quality run. Choose another --output.")
    with torch.cuda.device(device if device.type == "cuda" else -1):
        judge, scores = _prepare(arguments, device)
        names = entrants.PEERS if arguments.peers is None else arguments.peers
        found, scores.absent = peers.load(names, entrants.PEERS)
        folder.mkdir(parents=True, exist_ok=True)
        print(tables.heading(scores), flush=True)
        stopped = _judge_all(judge, [entrants.STOCK, *ours, *map(entrants.peer, found)], scores, folder)
    if scores.rows:
        print(tables.plain(scores.table()), *scores.notes(), render(scores, folder), sep="\n")
    return stopped or int(any(score.kind == "ours" and not score.figures for score in scores.rows))


def render(scores: Scores, folder: Path) -> str:
    """Write the Markdown report and the figure, and say what was written."""
    folder.mkdir(parents=True, exist_ok=True)
    heading = f"{tables.heading(scores)} | weights {scores.weights}"
    report = tables.document("INT8 Attention quality", heading, scores.notes(), [scores.table()])
    (folder / "quality.md").write_text(report, encoding="utf-8")
    if not scores.timed:
        return f"Wrote quality.md in {folder}."
    try:
        from . import figure
    except ImportError:
        return f"Wrote quality.md in {folder}. The figure needs matplotlib: install it and run the `report` command."
    figure.save(scores, folder / "quality.png")
    return f"Wrote quality.md, quality.png in {folder}."


def _device(index: int, reference: bool) -> torch.device:
    card = choose_card(index)
    if reference:
        return card if torch.cuda.is_available() else torch.device("cpu")
    try:
        kernel.kernel_name(card)
    except kernel.KernelUnavailable as reason:
        raise ValueError(f"{reason}. `--engine reference` with a small --grid needs no GPU.") from reason
    return card


def _prepare(arguments: argparse.Namespace, device: torch.device) -> tuple[Judge, Scores]:
    name = arguments.model or SmallWan.name
    path = arguments.weights or TRAINED[name]
    try:
        from . import weights

        if not (arguments.weights or path.exists()):
            _check_model(name, arguments)
            weights.save(_train(name, arguments.train_seconds, device), path)
    except ImportError as error:
        raise ValueError(f"{error}. This command needs safetensors, and scikit-image to train.") from error
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    model, steps, dropped = weights.load(path).to(device), arguments.steps, arguments.dropped
    _check_model(model.name, arguments)
    grid = Grid(*(arguments.grid or model.usual_grid))
    seeds = list(range(arguments.first_seed, arguments.first_seed + arguments.seeds))
    machine, timed = describe_machine(device, kernel), arguments.engine == "auto"
    scores = Scores(machine, digest, [*grid], steps, seeds, timed, model=model.name, dropped=dropped, our_warm_up=False)
    return Judge(model, grid, seeds, steps, dropped), scores


def _check_model(name: str, arguments: argparse.Namespace) -> None:
    if arguments.model not in (None, name):
        raise ValueError(f"--model is {arguments.model}, and the weights are those of {name}.")
    if arguments.dropped and name != Prompted.name:
        raise ValueError(f"--dropped needs --model {Prompted.name}, since {name} has no prompt.")


def _train(name: str, seconds: int, device: torch.device) -> VideoModel:
    try:
        from .footage import photographs
        from .training import train
    except ModuleNotFoundError as error:
        raise ValueError(
            "The Comfy Registry's copy of the pack has no trainer. Give --weights, or use a git checkout."
        ) from error
    photos = photographs().to(device)
    print(f"Training for {seconds} s, into {TRAINED[name]}.", flush=True)
    RESULTS.mkdir(exist_ok=True)
    model = train(name, photos, seconds, show_progress)
    clear_progress()
    return model


def _judge_all(judge: Judge, field: list[entrants.Entrant], scores: Scores, folder: Path) -> int:
    """Returns an exit code if the run was cut short, else 0."""
    save = functools.partial(replace_text, folder / SCORES_FILE, scores.to_json)
    try:
        for index, entrant in enumerate(field):
            show_progress(index / len(field), entrant.name)
            scores.rows.append(judge.score(entrant))
            save_so_far(save)
    except KeyboardInterrupt:
        return INTERRUPTED
    except DeviceLost as error:
        print(f"{error}. CUDA cannot go on in this process: run again without it.")
        return 1
    finally:
        clear_progress()
        if scores.rows:
            save_at_end(save, folder / SCORES_FILE, scores.to_json())
    return 0
