"""Reads a list of per-timestep scales as people type and paste it."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

MAX_ENTRIES = 10_000
SMALLEST, LARGEST = 1e-30, 1e30  # well inside float32, in which the kernel takes a scale
NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:e[+-]?[0-9]+)?", re.IGNORECASE)
LEADING_ZERO = re.compile(r",0[0-9]")
PADDING = re.compile(r"[\ufeff\u200b\[\](){}\"']")


@dataclass(frozen=True)
class ScaleList:
    """Scales for equal parts of the whole denoising range, from pure noise to the clean image."""

    scales: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "ScaleList":
        text = PADDING.sub(" ", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
        scales: list[float] = []
        for position, entry in enumerate(_entries(text), 1):
            if position > MAX_ENTRIES:
                raise ValueError(f"scales: entry {position:,} is over the limit of {MAX_ENTRIES:,} entries.")
            scales.append(_number(entry, position, decimal_commas=";" in text))
        if not scales:
            raise ValueError('scales is empty. Type one number, such as "1.0", or a list.')
        return cls(tuple(scales))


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
