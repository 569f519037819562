"""The lists of blocks that users type."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"))
SEPARATORS = re.compile(r"[\s,;\u3001\ufeff\u200b\[\]{}\"']+")
# A dash with a space only before it is a minus sign: "0 -1" is the first and the last block.
RANGE_MARK = re.compile(r"(?<=[0-9])(?:-[ \t]*|[ \t]+-[ \t]+|[ \t]*(?:\.\.\.?|to)[ \t]*)(?=-?[0-9])", re.IGNORECASE)
ENTRY = re.compile(r"(-?[0-9]{1,6})(?:~(-?[0-9]{1,6}))?")


@dataclass(frozen=True)
class BlockList:
    """Inclusive ranges of blocks. Negative numbers count from the end."""

    ranges: tuple[tuple[int, int], ...] = ()
    setting: str = "exact_blocks"

    @classmethod
    def parse(cls, text: str, setting: str = "exact_blocks") -> BlockList:
        text = RANGE_MARK.sub("~", unicodedata.normalize("NFKC", text).translate(DASHES))
        text = re.sub(r"^\s*\((.*)\)\s*$", r"\1", text, flags=re.DOTALL)  # "(3)" within a list may mean -3
        ranges = []
        for entry in filter(None, SEPARATORS.split(text)):
            match, shown = ENTRY.fullmatch(entry), entry.replace("~", "-")[:40]
            if not match:
                raise ValueError(f'{setting}: "{shown}" is not a block or a range. Write it like "0, 1, 38-39, -1".')
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last and (first < 0) == (last < 0):
                raise ValueError(f'{setting}: the range "{shown}" runs backwards. Write "{last}-{first}".')
            ranges.append((first, last))
        return cls(tuple(ranges), setting)

    def resolve(self, count: int) -> frozenset[int]:
        """The listed blocks of a model that has `count`."""
        ranges = [[end + count if end < 0 else end for end in ends] for ends in self.ranges]
        return frozenset(block for block in range(count) if any(first <= block <= last for first, last in ranges))

    def warnings(self, count: int) -> list[str]:
        """What only the model's length shows to be wrong with the list."""
        missing = sorted({end for ends in self.ranges for end in ends if not -count <= end < count})
        has = f"blocks 0 to {count - 1}" if count else "no blocks that can be numbered"
        found = [f"{self.setting} names {', '.join(map(str, missing))}, but the model has {has}."] if missing else []
        return found + [
            f'{self.setting}: the range "{first}-{last}" runs backwards in a model of {count} blocks, and is empty.'
            for first, last in self.ranges
            if -count <= min(first, last) <= max(first, last) < count and first % count > last % count
        ]


def runs(blocks: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each stretch of consecutive blocks."""
    found: list[tuple[int, int]] = []
    for block in sorted(blocks):
        first = found.pop()[0] if found and found[-1][1] == block - 1 else block
        found.append((first, block))
    return found


def spans(blocks: Iterable[int]) -> str:
    """Blocks as a BlockList reads them: "0-2, 7"."""
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs(blocks))
