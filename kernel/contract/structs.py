"""The constants and structs that Python and CUDA share. CUDA gets them as the header `shared.cuh`, made from these.

Every number of this module with a public name is there too: SCORE_LIMIT as kScoreLimit.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable

QUERY_TILE = 64
STATISTICS_THREADS = 256
SAMPLES = 160
# Their span is cut to so many leading bits. CFG's prompts then sample the same tokens, whatever their lengths, and
# share their rounding errors, which guidance would multiply.
SPAN_BITS = 4
TINY = 2.0**-126
# Inputs shrink by these powers of two first, so that no sum of finite values overflows.
QK_HEADROOM = 2.0**-16
V_HEADROOM = 2.0**-10
# A score is the sum of an integer product and a bias, each below this, so that it fits a float's mantissa.
SCORE_LIMIT = 2.07e6
# The finest step of a query is the norm of Q's mean over this.
MEAN_STEPS = 256.0
# An additive entry this far below its row's largest counts as masked; -10000 is a common padding value.
MASKED_BELOW = 9000.0

# A tile is uneven if a value's range is this far above or below the tile's mean. Each key then has its own scale, as
# a count of steps below the tile's.
LOUD_VALUE = 5.0
QUIET_VALUE = 1 / 6
SHARE_STEPS_PER_OCTAVE = 4.0
MOST_SHARE_STEPS = 80.0
# The largest value of a tile whose products are summed in fp16: 64 of them stay finite.
HALF_SUM_RANGE = 512.0

# The largest weight of a row in a tile. It leaves room for the error of the crude exponential.
FULL_BYTE = 252.0
# The crude exponential's error follows the weight's size. Its product of two lines is multiplied by this, an fp16
# number that leaves no error at the largest weight, and then lies so many octaves above 2^x on average.
CRUDE_GAIN = 71 / 64
CRUDE_EXCESS = 0.6147 + math.log2(CRUDE_GAIN)
# Nudges of this range leave no bias where weights are spread evenly over the octaves.
LARGEST_NUDGE = 0.499
NUDGE_SPAN = 0.215
# Steps of a float's bits. Its sign turns from row to row, and its size spreads evenly over rows, quarters and tiles.
DITHER_PER_LANE = 2**29 + 9 * 2**18
DITHER_PER_TILE = round(0.618034 * 2**23)

# Sparse attention: see docs/sparse.md.
MOST_SPARSE_TILES = 8192
STRETCH = 16  # queries, of which one is sampled
OUTLIER = 1.5  # a row is picked whose squared distance from its stretch's mean is so many times the usual
POOLED_KEYS = 4  # neighbours whose largest logit stands for all, which spares exponentials
# Masses are 2^(logit - MASS_SHIFT), with no row maximum: K is centred, so a row's logits lie around 0.
MASS_SHIFT = 100.0
LEAST_TOTAL = 2.0**-MASS_SHIFT
LARGEST_MASS = 2.0**126 / MOST_SPARSE_TILES
LOUDEST = 20.0  # octaves above the typical tile's range of values
NEXT_BLOCK = 0.5  # the share of a neighbouring block's need that counts as a block's own
NEXT_TILE = 0.08  # the same for a neighbouring tile
ALONE = 32.0  # a sample is alone where it needs so many times what the others around it do together
MISSED_STEPS = 2.0**24  # of a need of 1
SKETCH_DIM = 32
TILE_NOISE = 1 / 8  # the share of V's variance within a tile that its weighted mean is taken to keep
SPENDING = 2.0  # see reference/draw.py
MISSED_WEIGHT = 1.0
CHANCE_FLOOR = 0.1  # of an even share of the weight, which any tile may hold unseen
LEAST_TOLERANCE = 1e-6  # below it a call is dense
DENSE_FROM = 0.9
LEAST_CHANCE = 2.0**-12
FADE = 0.25  # the share of a tile's draws in which its weight is on the way to 0
FULL_REACH = 1 / (1 - FADE)
LEVELS_PER_OCTAVE = 1024.0  # of a weight
LIGHTEST = 2.0**-12  # so that a level fits 16 bits
GOLDEN_STEP = 0x9E3779B9 - 2**32  # of a tile's random number, from one sampling step to the next
# The same from one block of queries to the next. Each head adds its own part of a sixteenth: any one step falls into
# rhythm with some size of frame, and then repeats its errors in every frame.
BLOCK_STEP = 0x5C28F5C2
LEAST_GAIN = 2.0**-8
GAIN_OCTAVES = 32.0
BISECTIONS = 15
SURVEY_THREADS = 128
SAMPLED_KEYS = 2048  # by one block of threads
TILE_VALUES_BYTES = 2 * SKETCH_DIM + 16
SEEN_BYTES = 8
MISSED_BYTES = 16

# A tensor's dtype is passed as its place here.
TYPES = ("absent", "bool", "float16", "bfloat16", "float32")

_CODES = {"int": "i", "i64": "q", "u32": "I", "u64": "Q", "float": "f", "Strides": "5q"}


class Struct:
    """A kernel's argument, from its C declarations. Wide members come first, so that none needs padding."""

    def __init__(self, name: str, *declarations: str) -> None:
        self.name, self._declarations = name, declarations
        self._members: list[str] = []
        codes = "<"
        for declaration in declarations:
            kind, _, members = declaration.partition(": ")
            for member in members.split(", "):
                plain, _, count = member.rstrip("]").partition("[")
                self._members.append(plain)
                codes += ("Q" if kind.endswith("*") else _CODES[kind]) * int(count or 1)
        self.packer = struct.Struct(f"{codes}{-struct.calcsize(codes) % 8}x")

    def pack(self, **members: float | Iterable[int]) -> bytes:
        values = (members[name] for name in self._members)
        return self.packer.pack(*(x for value in values for x in (value if isinstance(value, Iterable) else [value])))

    def definition(self) -> str:
        pairs = (declaration.split(": ") for declaration in self._declarations)
        body = " ".join(f"{kind} {member};" for kind, members in pairs for member in members.split(", "))
        return f"struct {self.name} {{ {body} }};\nstatic_assert(sizeof({self.name}) == {self.packer.size});"


# Changes with every call.
BUFFERS = Struct(
    "Buffers",
    "const void*: input[3], mask, key_mask",  # key_mask has one row per key head: which keys are alive
    "const float*: k_range_on_device",
    "void*: out",
    "float*: lse, density",  # each null if it is not wanted
    "u8*: scratch",
    "u64: seed",
    "u32: step",
    "float: k_range, tolerance, fixed_density",  # a fixed density of 0 leaves it to the tolerance
)

# The same for every call of a shape. One launch covers `head_count` key heads, counted across the batch.
PROBLEM = Struct(
    "Problem",
    "Strides: input[3], mask, key_mask",
    "i64: query_tiles_at, key_tiles_at",
    "i64: logits_at, values_at, masses_at, seen_at, missed_at, worths_at, picks_at",  # the survey's
    "i64: draws_at, counts_at, totals_at, queue_at",
    "int: kv_heads, group, queries, keys, query_tiles, key_tiles, first_head, head_count, key_mask_type",
    "int: first_row, row_step",  # of the output
    "float: scale, logit_unit, q_sign",
)


def type_code(dtype: object) -> int:
    return TYPES.index("absent" if dtype is None else str(dtype).removeprefix("torch."))


def header() -> str:
    def camel(name: str) -> str:
        return "k" + name.title().replace("_", "")

    constants = [
        f"constexpr {type(value).__name__} {camel(name)} = {value!r};"
        for name, value in globals().items()
        if name.isupper() and isinstance(value, (int, float))
    ]
    return "\n".join(
        [
            "#pragma once",
            "using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned int;",
            "using u64 = unsigned long long; using i64 = long long;",
            *constants,
            f"enum Type {{ {', '.join(map(camel, TYPES))} }};",
            "struct Strides { i64 batch, head, token, channel, start; };",
            BUFFERS.definition(),
            PROBLEM.definition(),
        ]
    )
