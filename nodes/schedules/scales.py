"""Reads a list of per-timestep scales as people type and paste it."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

MAX_ENTRIES = 10_000
SMALLEST, LARGEST = 1e-30, 1e30  # well inside float32, in which the kernel takes a scale
NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:e[+-]?[0-9]+)?", re.IGNORECASE)
LEADING_ZERO = re.compile(r",0[0-9]")
WHOLE = re.compile(r"[0-9]{1,9}\.?")
PADDING = re.compile(r"[\ufeff\u200b\[\](){}\"']")


@dataclass(frozen=True)
class ScaleList:
    """Scales for equal parts of the whole denoising range, from pure noise to the clean image."""

    scales: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "ScaleList":
        text = PADDING.sub(" ", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
        _refuse_table(text)
        scales: list[float] = []
        for position, entry in enumerate(_entries(text), 1):
            if position > MAX_ENTRIES:
                raise ValueError(f"scales: entry {position:,} is over the limit of {MAX_ENTRIES:,} entries.")
            scales.append(_number(entry, position, decimal_commas=";" in text))
        if not scales:
            raise ValueError('scales: the box is empty. Type one number, such as "1.0", or a list.')
        return cls(tuple(scales))


def _refuse_table(text: str) -> None:
    """Step numbers or noise levels beside the scales are valid scales too, and would be read as such."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    rows = [list(_entries(line)) for line in lines]
    entries = [entry for row in rows for entry in row]
    labels: list[str] = []
    if len(rows) > 1 and all(len(row) > 1 for row in rows):
        column = [row[0] for row in rows]
        two_columns = len(entries) == 2 * len(rows) and not lines[0].endswith((",", ";"))
        if all(map(WHOLE.fullmatch, column)) or (two_columns and all(map(NUMBER.fullmatch, column))):
            steps = [after - before for before, after in pairwise(map(float, column))]
            labels = column if min(steps) > 0 or max(steps) < 0 else []
    counted = entries[::2]
    if len(entries) >= 6 and [entry.rstrip(".") for entry in counted] == [str(n + 1) for n in range(len(counted))]:
        labels = counted
    if labels:
        shown = ", ".join(label[:20] for label in labels[:3])
        raise ValueError(
            f"scales: this looks like a numbered list or a table, in which {shown} would be read as scales too. "
            'Keep only the scales, one on each line. If all are scales, write them on one line, as "1.0, 2.0".'
        )


def _entries(text: str) -> Iterator[str]:
    """Splits at every separator. A comma that may be a decimal mark stays inside its entry."""
    text = re.sub(r"(^|[,;])\s*(?=[,;])", r"\1 _ ", text.strip().rstrip(",; \t\r\n"))
    for chunk in text.replace(";", " ").split():
        if ";" not in text or "." in chunk:
            chunk = chunk.strip(",")
        if DECIMAL_COMMA.fullmatch(chunk) or LEADING_ZERO.search(chunk) or (";" in text and "," in chunk):
            yield chunk
        elif chunk:
            yield from ("" if entry == "_" else entry for entry in chunk.split(","))


def _number(entry: str, position: int, decimal_commas: bool) -> float:
    named = f'scales: entry {position}, "{entry[:40]}",'
    if not entry:
        raise ValueError(f"scales: entry {position} is empty. Fill it in, or remove the extra separator.")
    if "," in entry and not (decimal_commas and DECIMAL_COMMA.fullmatch(entry)):
        raise ValueError(
            f'{named} is ambiguous. Use decimal points ("1.0, 0.5"), or decimal commas with semicolons ("1,0; 0,5").'
        )
    digits = entry.replace(",", ".")
    if not NUMBER.fullmatch(digits):
        raise ValueError(f"{named} is not a number.")
    scale = float(digits)
    if not math.isfinite(scale):
        raise ValueError(f"{named} is not finite.")
    if scale <= 0:
        raise ValueError(f"{named} is not positive.")
    if not SMALLEST <= scale <= LARGEST:
        raise ValueError(f"{named} is outside {SMALLEST:g} to {LARGEST:g}.")
    return scale
