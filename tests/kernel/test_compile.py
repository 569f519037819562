"""Every target compiles without a GPU, without spills and within its card's limits.

An ordinary run compiles each distinct code path once. `--release` compiles the full matrix for every target.
"""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from int8_attention.kernel import PRECISIONS, TARGETS
from int8_attention.kernel.contract.tiles import SHARED_KIB, Room, capability_of, choose_tiles, needs_room
from int8_attention.kernel.jit.errors import JitError
from int8_attention.kernel.jit.nvrtc import Nvrtc, find_nvrtc
from int8_attention.kernel.runtime.variants import Variant, architecture, sources

DIMS = (32, 40, 64, 72, 80, 96, 128, 160, 256)
KEY_MASKS = ({"mask_dtype": torch.bool}, {"mask_dtype": torch.bfloat16})
MASKS = (
    {"causal": True},
    *KEY_MASKS,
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


def matrix(target, precision, full):
    """A variant for each run of the compiler."""

    def units(names, dims, options=({},)):
        variants = [variant(target, dim, precision, **chosen) for dim in dims for chosen in options]
        return {getattr(each, name): each for each in variants for name in names.split()}

    usual = (64, 128) if full else (128,)
    common = units("quantize attend", (64, 128)) | units("choose attend", usual, [{"sparse": True}])
    rare = (
        units("quantize attend", DIMS if full else (40, 256))
        | units("attend", usual, MASKS)
        | units("quantize attend", [128], [{"dtype": torch.float16}, {"dtype": torch.float32}])
        | units("quantize attend", [63], [{"aligned": False}])
        | units("quantize", [63], [{"aligned": False, "dtype": torch.float32}])
        | units("quantize", (64, 256) if full else (), [{"dtype": torch.float32}])
        | units("choose attend", (40, 96) if full else (), [{"sparse": True}])
        | units("attend", usual, [{"sparse": True, **mask} for mask in KEY_MASKS])
    )
    # In an ordinary run the two precisions take turns at the rare ones.
    return common | (rare if full else dict(list(rare.items())[PRECISIONS.index(precision) :: len(PRECISIONS)]))


def earlier_with_the_same_code(target):
    """A target stands for those after it. RTX 50 goes first, so that it stands for the other Blackwells."""
    order = sorted(TARGETS, key=lambda each: each != "sm_120")
    return [other for other in order[: order.index(target)] if branches(other) == branches(target)]


def branches(target):
    """Which side of each of the sources' tests of the architecture a target is on."""
    limits = re.findall(r"__CUDA_ARCH__ (?:>=|<) (\d+)", text := "".join(sources().values()))
    assert len(limits) == text.count("__CUDA_ARCH__")
    return [10 * capability_of(target) >= int(limit) for limit in limits]


def check(nvrtc, target, jobs):
    capability = capability_of(target)
    if capability not in nvrtc.capabilities:
        pytest.skip(f"NVRTC {nvrtc.version} does not know {target}")

    def compile_one(unit):
        chosen = architecture(None, capability, nvrtc.capabilities)
        return nvrtc.compile(unit.source, sources(), chosen, (*unit.options, "--ptxas-options=-v"))

    faults = []
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        for (unit, variant), compiled in zip(jobs.items(), pool.map(compile_one, jobs), strict=True):
            assert compiled.image.startswith(b"\x7fELF")
            frames = re.findall(r"properties for (\w+)\s.*?(\d+ bytes stack frame.*)", compiled.log)
            assert frames, compiled.log
            found = [f"{function} has {sizes}" for function, sizes in frames if re.search("[1-9]", sizes)]
            forbidden = "warning|Performance Loss" + "|bytes smem" * (unit == variant.attend)
            found += [line for line in compiled.log.splitlines() if re.search(forbidden, line)]
            faults += [f"{variant}: {fault}" for fault in found]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.fixture
def full(pytestconfig):
    return pytestconfig.getoption("release")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", TARGETS)
def test_torchs_nvrtc(target, precision, full):
    alike = [] if full else earlier_with_the_same_code(target)
    done = {unit for other in alike for unit in matrix(other, precision, full)}
    plain = variant(target, 128, precision)
    jobs = {unit: each for unit, each in matrix(target, precision, full).items() if unit not in done}
    check(compiler("torch"), target, jobs | {plain.attend: plain})


@pytest.mark.parametrize("target", TARGETS)
def test_nvrtc_12(target, full):
    settings = itertools.product((64, 128), PRECISIONS) if full else [(128, "fast")]
    jobs = {}
    for dim, precision in settings:
        dense, sparse = (variant(target, dim, precision, sparse=sparse) for sparse in (False, True))
        jobs[dense.attend] = dense
        if full or not earlier_with_the_same_code(target):
            jobs |= {dense.quantize: dense, sparse.choose: sparse, sparse.attend: sparse}
    check(compiler("12"), target, jobs)


@pytest.mark.parametrize("target", TARGETS)
def test_resident_blocks_fit_shared_memory(target):
    # The driver keeps 1 KiB per block from Ampere on, and a multiprocessor has that much more.
    reserved = 1024 * (capability_of(target) >= 80)
    for dim, precision, roomy in itertools.product(DIMS, PRECISIONS, Room):
        tiles = choose_tiles(target, dim, precision, roomy)
        assert tiles.blocks_per_sm * (tiles.shared_bytes + reserved) <= 1024 * SHARED_KIB[target] + reserved, tiles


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
