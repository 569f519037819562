"""A table of text cells, for the terminal, Markdown and the nodes' panels. Its first column holds labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

BLANK = "-"


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    highlight: list[int] = field(default_factory=list)


def text_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines)


def markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, [":--", *["--:"] * (len(columns) - 1)], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
