"""Reads a list of per-timestep scales as people type and paste it."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

MAX_ENTRIES = 10_000
SMALLEST, LARGEST = 1e-30, 1e30  # well inside float32, in which the kernel takes a scale
NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:e[+-]?[0-9]+)?", re.IGNORECASE)
LEADING_ZERO = re.compile(r",0[0-9]")
WHOLE = re.compile(r"[0-9]{1,9}\.?")
BETWEEN_ROWS = re.compile(r"[\])][,;\s]*[\[(]")  # as in [(1, 1.0), (5, 0.9)]
PADDING = re.compile(r"[\ufeff\u200b\[\](){}\"']")


@dataclass(frozen=True)
class ScaleList:
    """Scales for equal parts of the whole denoising range, from pure noise to the clean image."""

    scales: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "ScaleList":
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
        bare = PADDING.sub(" ", text)
        entries = list(islice(_entries(bare), MAX_ENTRIES + 1))
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"scales: entry {len(entries):,} is over the limit of {MAX_ENTRIES:,} entries.")
        if not entries:
            raise ValueError('scales: the box is empty. Type one number, such as "1.0", or a list.')
        if labels := _labels(PADDING.sub(" ", BETWEEN_ROWS.sub("\n", text))):
            shown = ", ".join(label[:20] for label in labels[:3])
            raise ValueError(
                f"scales: this looks like a numbered list or a table, in which {shown} would be read as scales too. "
                'Keep only the scales, one on each line. If all are scales, write them on one line, as "1.0, 2.0".'
            )
        decimal_commas = ";" in bare
        return cls(tuple(_number(entry, position, decimal_commas) for position, entry in enumerate(entries, 1)))


def _labels(text: str) -> list[str]:
    """Step numbers or noise levels beside the scales, which are valid scales too and would be read as such."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    rows = [list(_entries(line)) for line in lines]
    entries = [entry for row in rows for entry in row]
    if len(entries) >= 5 and _counts(entries[::2]):
        return entries[::2]
    if len(rows) < 2 or min(map(len, rows)) < 2:
        return []
    if len(rows) == 2 and len(rows[0]) == len(rows[1]) and _counts(rows[0]):
        return rows[0]
    column = [row[0] for row in rows]
    two_columns = len(entries) == 2 * len(rows) and not lines[0].endswith((",", ";"))
    if not (all(map(WHOLE.fullmatch, column)) or (two_columns and all(map(NUMBER.fullmatch, column)))):
        return []
    steps = [after - before for before, after in pairwise(map(float, column))]
    return column if min(steps) > 0 or max(steps) < 0 else []


def _counts(entries: list[str]) -> bool:
    return all(entry.rstrip(".") == str(number) for number, entry in enumerate(entries, 1))


def _entries(text: str) -> Iterator[str]:
    """Splits at every separator. A comma that may be a decimal mark stays inside its entry."""
    text = re.sub(r"(^|[,;])\s*(?=[,;])", r"\1 _ ", text.strip().rstrip(",; \t\r\n"), count=MAX_ENTRIES + 1)
    semicolons = ";" in text
    for chunk in text.replace(";", " ").split():
        if not semicolons or "." in chunk:
            chunk = chunk.strip(",")
        if DECIMAL_COMMA.fullmatch(chunk) or LEADING_ZERO.search(chunk) or (semicolons and "," in chunk):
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
