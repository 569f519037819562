"""Every target compiles without a GPU, without spills and within its card's limits."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from int8_attention.kernel import PRECISIONS, TARGETS
from int8_attention.kernel.config import SHARED_KIB, capability_of, choose_tiles, needs_room
from int8_attention.kernel.jit.errors import JitError
from int8_attention.kernel.jit.nvrtc import Nvrtc, find_nvrtc
from int8_attention.kernel.variants import Variant, architecture, sources

DIMS = (32, 40, 64, 72, 80, 96, 128, 160, 256)
MASKS = (
    {"causal": True},
    {"mask_dtype": torch.bool},
    {"mask_dtype": torch.bfloat16},
    {"mask_dtype": torch.bool, "causal": True},
    {"mask_dtype": torch.bool, "dense_mask": True},
    {"mask_dtype": torch.float32, "dense_mask": True, "causal": True},
)


@cache
def compiler(which):
    if which == "12":
        if "NVRTC_12_PATH" not in os.environ:
            pytest.skip("set NVRTC_12_PATH to a libnvrtc.so.12")
        return Nvrtc(os.environ["NVRTC_12_PATH"])
    try:
        return find_nvrtc()
    except JitError as error:
        pytest.skip(str(error))


def variant(target, dim, precision, dtype=torch.bfloat16, **options):
    roomy = needs_room("mask_dtype" in options, "dense_mask" in options, "causal" in options)
    return Variant(choose_tiles(target, dim, precision, roomy), dtype, **options)


def check(nvrtc, target, variants, units=("quantize", "attend")):
    capability = capability_of(target)
    if capability not in nvrtc.capabilities:
        pytest.skip(f"NVRTC {nvrtc.version} does not know {target}")
    jobs = {getattr(variant, unit): variant for variant in variants for unit in units}

    def compile_one(unit):
        chosen = architecture(None, capability, nvrtc.capabilities)
        return nvrtc.compile(unit.source, sources(), chosen, (*unit.options, "--ptxas-options=-v"))

    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        for (unit, variant), compiled in zip(jobs.items(), pool.map(compile_one, jobs), strict=True):
            where, tiles = f"{unit.source} for {variant}:\n{compiled.log}", variant.tiles
            assert compiled.image.startswith(b"\x7fELF"), where
            assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", compiled.log)) == {"0"}, where
            assert not re.search("warning|Performance Loss", compiled.log), where
            if unit == variant.attend:
                assert "bytes smem" not in compiled.log, where
                # The driver keeps 1 KiB per block from Ampere on, and a multiprocessor has that much more.
                reserved = 1024 * (capability >= 80)
                assert tiles.blocks_per_sm * (tiles.shared_bytes + reserved) <= 1024 * SHARED_KIB[target] + reserved


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", TARGETS)
class TestTorchsNvrtc:
    def test_head_dims(self, target, precision):
        check(compiler("torch"), target, [variant(target, dim, precision) for dim in DIMS])

    def test_masks(self, target, precision):
        variants = [variant(target, dim, precision, **mask) for dim in (64, 128) for mask in MASKS]
        check(compiler("torch"), target, variants, ["attend"])

    def test_fp16_and_unaligned_rows(self, target, precision):
        variants = [variant(target, 128, precision, torch.float16), variant(target, 63, precision, aligned=False)]
        check(compiler("torch"), target, variants)


@pytest.mark.parametrize("target", TARGETS)
def test_nvrtc_12(target):
    check(compiler("12"), target, [variant(target, dim, precision) for dim in (64, 128) for precision in PRECISIONS])


def test_a_card_newer_than_the_compiler_gets_ptx():
    nvrtc = compiler("torch")
    unit = variant("sm_86", 64, "fast").attend
    image = nvrtc.compile(unit.source, sources(), architecture(None, 990, nvrtc.capabilities), unit.options).image
    assert f".target sm_{max(nvrtc.capabilities)}".encode() in image


def test_a_size_that_disagrees_with_the_host_does_not_compile():
    unit = variant("sm_89", 64, "fast").attend
    options = [option + "0" * option.startswith("-DKEY_TILE_BYTES") for option in unit.options]
    with pytest.raises(JitError, match="static assertion"):
        compiler("torch").compile(unit.source, sources(), "sm_89", options)
