"""What the commands share: argument types, the choice of card, and the progress bar."""

import argparse
import sys

import torch

INTERRUPTED = 130
BAR_WIDTH = 24


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def choose_card(index: int) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if cards and not 0 <= index < cards:
        raise ValueError(f"--device is {index}, and this machine's GPUs are numbered 0 to {cards - 1}.")
    return torch.device("cuda", index if cards else 0)


def show_progress(share: float, activity: str) -> None:
    _status_line(f"[{'#' * round(share * BAR_WIDTH):.<{BAR_WIDTH}}] {share:4.0%} {activity}")


def clear_progress() -> None:
    _status_line("")


def _status_line(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:79.79}\r", end="", file=sys.stderr, flush=True)
