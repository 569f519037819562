"""Measured speeds on disk, beside the compiled kernels. A damaged file costs a measurement and nothing else."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch

from ..jit.cache import cache_directory, write_whole
from ..jit.driver import driver_version
from ..jit.nvrtc import find_nvrtc
from .cards import Card
from .speeds import Case, Speeds
from .variants import sources

_METHOD = 1  # goes up when speeds are measured or stored in another way


def read(card: Card, case: Case) -> Speeds | None:
    path = _path(card, case)
    try:
        stored = json.loads(path.read_bytes())
        return Speeds(**stored["speeds"]) if stored["seal"] == _digest(path.name, stored["speeds"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write(card: Card, case: Case, speeds: Speeds) -> None:
    path, fields = _path(card, case), asdict(speeds)
    write_whole(path, json.dumps({"speeds": fields, "seal": _digest(path.name, fields)}).encode())


def erase(card: Card) -> None:
    for path in cache_directory().glob(f"{_prefix(card)}-*.json"):
        path.unlink(missing_ok=True)


def _path(card: Card, case: Case) -> Path:
    versions = (torch.__version__, torch.backends.cudnn.version(), driver_version(), find_nvrtc().version)
    code = (_METHOD, sorted(sources().items()), card.tiles(case.target, case.head_dim, case.precision))
    return cache_directory() / f"{_prefix(card)}-{_digest(versions, code, case)}.json"


def _prefix(card: Card) -> str:
    """Cards of one model share their speeds, and so their pictures."""
    return f"speed-{_digest(card.name, card.multiprocessors)}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
