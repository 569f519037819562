"""How a model's blocks are numbered, and the lists of them that users type."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .tally import Shape

MAX_BLOCKS = 4096
DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"))
SEPARATORS = re.compile(r"[\s,;\u3001\ufeff\u200b\[\]{}\"']+")
# A dash with a space only before it is a minus sign: "0 -1" is the first and the last block.
RANGE_MARK = re.compile(r"(?<=[0-9])(?:-[ \t]*|[ \t]+-[ \t]+|[ \t]*(?:\.\.\.?|to)[ \t]*)(?=-?[0-9])", re.IGNORECASE)
ENTRY = re.compile(r"(-?[0-9]{1,6})(?:~(-?[0-9]{1,6}))?")


@dataclass(frozen=True)
class BlockList:
    """Inclusive ranges of blocks. Negative numbers count from the end."""

    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "BlockList":
        text = RANGE_MARK.sub("~", unicodedata.normalize("NFKC", text).translate(DASHES))
        text = re.sub(r"^\s*\((.*)\)\s*$", r"\1", text, flags=re.DOTALL)  # "(3)" within a list may mean -3
        ranges = []
        for entry in filter(None, SEPARATORS.split(text)):
            match, shown = ENTRY.fullmatch(entry), entry.replace("~", "-")[:40]
            if not match:
                raise ValueError(f'exact_blocks: "{shown}" is not a block or a range. Write it like "0, 1, 38-39, -1".')
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last and (first < 0) == (last < 0):
                raise ValueError(f'exact_blocks: the range "{shown}" runs backwards. Write "{last}-{first}".')
            ranges.append((first, last))
        return cls(tuple(ranges))

    def resolve(self, count: int) -> set[int]:
        """The listed blocks of a model that has `count`. Those past its end stay, since `count` may be a guess."""
        blocks: set[int] = set()
        for first, last in self.ranges:
            start, stop = (end + count if end < 0 else end for end in (first, last))
            blocks.update(range(max(start, 0), min(stop, MAX_BLOCKS) + 1))
        return blocks

    def missing(self, count: int) -> list[int]:
        return sorted({end for ends in self.ranges for end in ends if not -count <= end < count})

    def backwards(self, count: int) -> list[str]:
        """The ranges, such as "30--20", that only this model's length shows to hold no block."""
        inside = ((first, last) for first, last in self.ranges if -count <= first < count and -count <= last < count)
        return [f"{first}-{last}" for first, last in inside if first % count > last % count]


class BlockCursor:
    """Follows one model call through its blocks, which are numbered from 0 in the order that they first run.

    ComfyUI's `block_index` restarts within a model, so it only tells blocks apart. Where a model has none,
    each self-attention call opens a block.
    """

    __slots__ = ("_label", "_numbers", "_unlabelled", "block", "position")

    def __init__(self, numbers: dict[Any, int]) -> None:
        self._numbers = numbers  # kept for the whole run, so that a call which skips blocks renumbers none
        self._label: Any = None
        self._unlabelled = 0
        self.block = 0
        self.position = 0  # of the attention call within its block

    def advance(self, options: dict[str, Any], shape: Shape | None) -> None:
        index = options.get("block_index")
        label: Any
        if index is not None:
            label = (options.get("block"), options.get("block_type"), index)
        else:
            self._unlabelled += shape is not None and shape[2] == shape[3]
            label = self._unlabelled
        if label == self._label:
            self.position += 1
        else:
            self._label, self.position = label, 0
            self.block = self._numbers.setdefault(label, len(self._numbers))


def listed_blocks(network: torch.nn.Module) -> int:
    """The number of blocks that the network's structure suggests, before any call has shown the real one."""
    return _count_blocks(network.named_modules())


def top_level_blocks(network: torch.nn.Module) -> int:
    """The same for most transformers, in microseconds rather than milliseconds, and 0 for a UNet."""
    return _count_blocks(network.named_children())


def _count_blocks(modules: Iterable[tuple[str, torch.nn.Module]]) -> int:
    return sum(
        not isinstance(block, torch.nn.Sequential)  # a UNet's stages, which hold the blocks
        for name, module in modules
        if isinstance(module, torch.nn.ModuleList) and name.endswith(("blocks", "layers", "refiner"))
        for block in module
    )
