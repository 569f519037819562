"""Saving a run's results as it goes, to a file that other programs may be using."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path


def replace_text(path: Path, text: Callable[[], str]) -> None:
    """In one step, so that an interrupt never leaves half a file. No other run writes while `text` reads the file."""
    lock = path.with_name(f"{path.name}.lock")
    file = lock.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text())
        lock.replace(path)
    except BaseException:
        lock.unlink(missing_ok=True)
        raise


def save_so_far(save: Callable[[], None]) -> None:
    """Windows refuses to replace a file that is open elsewhere. That is no reason to stop: a later save catches up."""
    with contextlib.suppress(OSError, ValueError):
        save()


def save_at_end(save: Callable[[], None], path: Path, text: str) -> None:
    """If `save` cannot write `path`, `text` gets a file beside it."""
    try:
        save()
    except (OSError, ValueError) as error:
        spare = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
        spare.write_text(text, encoding="utf-8")
        print(f"This run is saved in {spare}, since {path.name} could not be updated: {error}")
