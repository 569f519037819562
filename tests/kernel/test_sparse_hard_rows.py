"""The tolerance holds where a few rows look at keys that their neighbours ignore."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from int8_attention import kernel

from .engines import drawing_engines, oracle, worst_head

TOKENS = 8192
presets = pytest.mark.parametrize("tolerance", kernel.TOLERANCES.values())


class Scene:
    """8 frames of 32 x 32 tokens that attend to their neighbours."""

    def __init__(self):
        self.noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        place = torch.cartesian_prod(torch.arange(8) / 2, torch.arange(32) / 8, torch.arange(32) / 8)
        phase = place @ self.noise(3, 64)
        feature = torch.cat((phase.cos(), phase.sin()), 1) / 8 * math.sqrt(14 * math.sqrt(128))
        self.q, self.k = (feature + 0.4 * self.noise(TOKENS, 128) for _ in range(2))
        self.v = (place @ self.noise(3, 128) * 0.7).cos() + 0.5 * self.noise(TOKENS, 128)

    def some_rows(self, count):
        return self.noise(2048).argsort()[:count] + 2048

    def add_word(self, rows, key, pull=14):
        word = F.normalize(self.noise(128), dim=0)
        self.q[rows] += pull * word
        self.k[key], self.v[key] = 224 / pull * word, self.noise(128)

    def inputs(self, engine, rows=slice(2048, 4096)):
        return [x[None, None].to(engine.device, torch.bfloat16) for x in (self.q[rows], self.k, self.v)]


def an_object(scene, key=8000):
    token = torch.arange(TOKENS)
    scene.add_word((token % 32 // 6 == 2) & (token // 32 % 32 // 6 == 2), key)


def an_object_and_an_early_word(scene):
    an_object(scene, 3)


def scattered_rows_and_a_large_key(scene):
    scene.add_word(scene.some_rows(80), 6500, pull=7)


def a_reference_image(scene):
    scene.k[-1024:], scene.v[-1024:] = scene.noise(2, 1024, 128)
    scene.q[scene.some_rows(100)] += 1.6 * scene.k[-1000::10]


def loud_registers(scene):
    registers = torch.arange(8) * 1021 + 77
    scene.k[registers], scene.v[registers] = 5 * scene.noise(8, 128), 20 * scene.noise(8, 128)


def a_silent_sink(scene):
    scene.add_word(slice(None), 5)
    scene.v[5] = 0


@drawing_engines
@pytest.mark.parametrize(
    "change",
    [
        an_object,
        an_object_and_an_early_word,
        scattered_rows_and_a_large_key,
        a_reference_image,
        loud_registers,
        a_silent_sink,
    ],
)
def test_the_tolerance_holds_and_tiles_are_still_skipped(engine, change):
    change(scene := Scene())
    inputs = scene.inputs(engine)
    # Against the dense call, since INT8's own error on so large a key is not the draw's.
    dense = engine(*inputs)
    for seed, tolerance in enumerate(kernel.TOLERANCES.values()):
        out, density = engine.sparse(*inputs, tolerance=tolerance, seed=seed, return_density=True)
        assert worst_head(out, dense) < tolerance and density < 0.8
        sizes = [x.float().view(-1, 128 * 128).norm(dim=1) for x in (out, dense)]
        assert (sizes[0] / sizes[1]).max() < 1.2


@drawing_engines
def test_a_word_is_found_from_few_queries(engine):
    an_object(scene := Scene())
    inputs = scene.inputs(engine, slice(2432, 2688))
    mean = sum(engine.sparse(*inputs, step=step).float() for step in range(8)) / 8
    assert worst_head(mean, oracle(*inputs)) < kernel.TOLERANCES["balanced"]


@drawing_engines
@presets
@pytest.mark.parametrize("rows", [20, 200])
def test_the_tolerance_holds_where_some_rows_each_seek_their_own_key(engine, tolerance, rows):
    scene = Scene()
    keys, words = scene.noise(TOKENS).argsort()[:rows], F.normalize(scene.noise(rows, 128), dim=1)
    scene.q[scene.some_rows(rows)] += 14 * words
    scene.k[keys], scene.v[keys] = 16 * words, scene.noise(rows, 128)
    inputs = scene.inputs(engine)
    assert worst_head(engine.sparse(*inputs, tolerance=tolerance), engine(*inputs)) < tolerance


@drawing_engines
@presets
def test_a_head_whose_rows_cannot_be_foreseen_goes_dense(engine, tolerance):
    q, k, v = engine.inputs(1, 1, 1024, TOKENS, 128)
    q = 2 * k[:, :, engine.noise(TOKENS).argsort()[:1024]]
    assert engine.sparse(q, k, v, tolerance=tolerance, return_density=True)[1] == 1


@drawing_engines
@pytest.mark.parametrize("sought", [TOKENS // 2, TOKENS * 3 // 4])
@pytest.mark.parametrize("tolerance", [0.08, 0.15, 0.3])
def test_the_tolerance_holds_where_rows_need_a_whole_region_evenly(engine, tolerance, sought):
    # All its tiles then have a chance near 1, where the fade is most of the variance.
    q, k, v = engine.inputs(1, 1, 512, TOKENS, 64)
    q, k = 0.3 * q, 0.3 * k
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, :sought, 0] = 12
    out, density = engine.sparse(q, k, v, tolerance=tolerance, return_density=True)
    assert worst_head(out, engine(q, k, v)) < tolerance and density < 0.85
