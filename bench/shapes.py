"""The attention shapes of real models, and how users name them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..kernel import MAX_HEAD_DIM


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool = False

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def operations(self) -> int:
        """Multiplications and additions in the two matrix products; a causal call needs half."""
        return (2 if self.causal else 4) * self.scores * self.head_dim

    @property
    def query_bytes(self) -> int:
        return 2 * self.batch * self.heads * self.queries * self.head_dim

    @property
    def sizes(self) -> str:
        """The shape as `select` reads it."""
        tokens = str(self.queries) if self.queries == self.keys else f"{self.queries}x{self.keys}"
        return f"{self.batch}x{self.heads}x{tokens}x{self.head_dim}" + ("-causal" if self.causal else "")

    @property
    def swept(self) -> bool:
        return "@" in self.name

    def at_length(self, tokens: int) -> "Shape":
        return replace(self, name=f"{self.name}@{tokens}", queries=tokens, keys=tokens)

    def reduced(self) -> "Shape":
        """The same head size with few enough heads and tokens for the reference on a CPU."""
        return replace(
            self, batch=1, heads=min(self.heads, 2), queries=min(self.queries, 4608), keys=min(self.keys, 4608)
        )


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("smoke", 1, 8, 1000, 1000, 128),
        Shape("sd15", 2, 8, 4096, 4096, 40),
        Shape("sana", 2, 70, 1024, 1024, 32),
        Shape("sdxl-1k", 2, 20, 1024, 1024, 64),
        Shape("sdxl-4k", 2, 10, 4096, 4096, 64),
        Shape("sd35", 2, 38, 4429, 4429, 64),
        Shape("flux", 1, 24, 4608, 4608, 128),
        Shape("flux-2k", 1, 24, 16896, 16896, 128),
        Shape("flux2", 1, 48, 4608, 4608, 128),
        Shape("qwen-image", 1, 24, 7017, 7017, 128),
        Shape("z-image", 1, 30, 4224, 4224, 128),
        Shape("fa3-8k", 2, 16, 8192, 8192, 128),
        Shape("ltx", 1, 32, 14080, 14080, 64),
        Shape("wan-cross", 1, 40, 32760, 512, 128),
        Shape("wan-480p", 1, 12, 32760, 32760, 128),
        Shape("wan-720p", 1, 40, 75600, 75600, 128),
        Shape("hunyuan-video", 1, 24, 119056, 119056, 128),
        Shape("causal-4k", 1, 32, 4096, 4096, 128, causal=True),
        Shape("causal-16k", 1, 32, 16384, 16384, 128, causal=True),
    )
}

GROUPS = {
    "sdxl": ("sdxl-1k", "sdxl-4k"),
    "wan": ("wan-cross", "wan-480p", "wan-720p"),
    "image": ("sd15", "sana", "sdxl-1k", "sdxl-4k", "sd35", "flux", "flux2", "qwen-image", "z-image"),
    "video": ("ltx", "wan-cross", "wan-480p", "wan-720p", "hunyuan-video"),
    "long": ("flux-2k", "wan-480p", "wan-720p"),
    "causal": ("causal-4k", "causal-16k"),
}

SWEEP_LENGTHS = (512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


def select(names: Iterable[str]) -> list[Shape]:
    """Resolve shape names, group names and custom shapes, in order and without repeats."""
    members = (member for name in names for member in GROUPS.get(name, (name,)))
    return list(dict.fromkeys(SHAPES.get(member) or _parse(member) for member in members))


def _parse(text: str) -> Shape:
    match = re.fullmatch(r"(\d{1,9}(?: *[x\u00d7,] *\d{1,9}){3,4})(-causal)?", text.strip().lower())
    if match is None:
        raise ValueError(
            f"Unknown shape {text!r}. Write BATCHxHEADSxTOKENSxDIM or BATCHxHEADSxQUERIESxKEYSxDIM, "
            f"such as 1x24x4096x128 or 1x32x2048x64-causal, or one of: {', '.join([*GROUPS, *SHAPES])}."
        )
    batch, heads, *tokens, head_dim = (int(size) for size in re.findall(r"\d+", match[1]))
    shape = Shape("", batch, heads, tokens[0], tokens[-1], head_dim, causal=bool(match[2]))
    if shape.operations == 0:
        raise ValueError(f"Shape {text!r} has a size of 0.")
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"Shape {text!r} has head dim {head_dim}, and the limit is {MAX_HEAD_DIM}.")
    if shape.causal and shape.queries != shape.keys:
        raise ValueError(f"Causal shape {text!r} needs as many queries as keys: kernels align other masks differently.")
    return replace(shape, name=shape.sizes)
