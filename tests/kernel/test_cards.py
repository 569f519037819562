"""Tiles and architectures for each card, and the check that guards every variant."""

import random
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from int8_attention import kernel
from int8_attention.kernel.contract import tiles as config
from int8_attention.kernel.jit.errors import JitError
from int8_attention.kernel.runtime import cards, launch, selfcheck, variants

from .engines import Engine, gpu_engines

NVRTC_12_6 = (50, 60, 70, 75, 80, 86, 87, 89, 90)
NVRTC_13 = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)


@pytest.mark.parametrize(
    ("target", "card", "known", "expected"),
    [
        (None, 89, NVRTC_13, "sm_89"),
        (None, 90, NVRTC_13, "sm_90a"),
        (None, 120, NVRTC_12_6, "compute_90"),
        (None, 130, NVRTC_13, "compute_121"),
        (None, 90, NVRTC_12_6[:-1], None),
        (None, 75, (60, 70), None),
        ("sm_75", 90, NVRTC_13, "compute_75"),
        ("sm_120", 89, NVRTC_13, "sm_89"),
    ],
)
def test_architecture(target, card, known, expected):
    assert variants.architecture(target, card, known) == expected


@pytest.mark.parametrize("target", kernel.TARGETS)
@pytest.mark.parametrize("precision", kernel.PRECISIONS)
def test_every_head_dim_has_tiles_and_a_mask_keeps_the_format(target, precision):
    for dim in range(1, kernel.MAX_HEAD_DIM + 1):
        tilings = [config.choose_tiles(target, dim, precision, room) for room in config.Room]
        assert len({tuple(getattr(tiles, field.name) for field in fields(config.Format)) for tiles in tilings}) == 1
        assert all(tiles.shared_bytes <= 1024 * config.SHARED_KIB[target] for tiles in tilings)
        assert all(tiles.block_m % config.QUERY_TILE == 0 for tiles in tilings)


def test_heads_per_launch_bounds_the_scratch_of_long_calls():
    pick = random.Random(0)
    for _ in range(200):
        heads, tokens = pick.randint(24, 64), pick.randint(60_000, 300_000)
        head_bytes, q_bytes = 410 * tokens, 256 * tokens * heads
        count = config.heads_per_launch(heads, head_bytes, q_bytes, -(-tokens // 192), 132, tokens)
        assert 1 <= count <= heads
        assert count * head_bytes < 0.75 * q_bytes
    assert config.heads_per_launch(24, 2_000_000, 28_000_000, 24, 132, 4608) == 24


@pytest.fixture
def install(monkeypatch):
    """Pretend that these cards, by compute capability, are in the machine."""

    def install(*capabilities):
        def properties(index):
            major, minor = divmod(capabilities[index], 10)
            return SimpleNamespace(name=f"Card {index}", major=major, minor=minor, multi_processor_count=64)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(cards, "Context", lambda index: None)
        monkeypatch.setattr(cards, "find_nvrtc", lambda: None)
        monkeypatch.setattr(cards, "_cards", {})

    return install


def test_unlike_cards_each_get_their_own_answer(install):
    install(61, 70, 75, 89, 90, 130)
    for index, capability in enumerate(("6.1", "7.0")):
        with pytest.raises(kernel.KernelUnavailable, match=f"Card {index} .* {capability}.*7.5"):
            kernel.kernel_name(f"cuda:{index}")
    names = [kernel.kernel_name(f"cuda:{index}") for index in range(2, 6)]
    assert names == ["sm_75 mma.sync", "sm_89 mma.sync", "sm_90 wgmma", "sm_86 mma.sync"]
    assert kernel.kernel_name("cuda:4", head_dim=160) == "sm_90 mma.sync"


def test_a_target_that_the_card_cannot_run(install):
    install(75, 120)
    for device, target, dim in (("cuda:1", "sm_90", 128), ("cuda:0", "sm_89", 256)):
        with pytest.raises(kernel.KernelUnavailable, match=f"{target}.*cannot run"):
            kernel.kernel_name(device, target, dim)


def test_foreign_machines(install, monkeypatch):
    install()
    for device, message in (("mps", "mps.*NVIDIA"), ("cuda:0", "no CUDA device")):
        with pytest.raises(kernel.KernelUnavailable, match=message):
            kernel.self_check(device)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(kernel.KernelUnavailable, match="ROCm"):
        kernel.kernel_name("cuda:0")


@gpu_engines
def test_self_check_passes_and_leaves_the_random_state_alone(engine, monkeypatch):
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert 0.002 < kernel.self_check("cuda", engine.precision, engine.target) < selfcheck.LIMIT / 2
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("quarter * 2 + key % 2", "quarter * 2 + (key + 1) % 2"),
        ("kValueZero = 128", "kValueZero = 128 +"),
        ("kMagic = 0x1.8p23f", "kMagic = 0x1.8p26f"),
    ],
    ids=["keys swapped", "does not compile", "wrong scale"],
)
def test_a_broken_variant_is_turned_off_with_one_message(good, bad, monkeypatch, caplog, tmp_path):
    broken = {**variants.sources(), "layout.cuh": variants.sources()["layout.cuh"].replace(good, bad)}
    assert broken != variants.sources()
    monkeypatch.setattr("int8_attention.kernel.jit.cache._chosen", tmp_path)
    monkeypatch.setattr(cards, "_cards", {})
    monkeypatch.setattr(launch, "_plans", {})
    engine = Engine("cuda", "fast")
    inputs = engine.inputs(1, 2, 100, 200, 64)
    with monkeypatch.context() as patch:
        patch.setattr(cards, "sources", lambda: broken)
        for _ in range(3):
            with pytest.raises(kernel.KernelUnavailable, match=r"(?s)turned off.*report"):
                engine(*inputs)
    assert len([record for record in caplog.records if record.name == "int8_attention"]) == 1
    Engine("cuda", "accurate").check(*inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.cuda.OutOfMemoryError])
def test_interrupts_and_lack_of_memory_pass_through_and_turn_nothing_off(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(selfcheck, "_verdicts", {})
    with monkeypatch.context() as patch:
        patch.setattr(selfcheck.Plan, "run", fail)
        with pytest.raises(error):
            kernel.self_check("cuda")
    assert kernel.self_check("cuda") < selfcheck.LIMIT


@pytest.mark.gpu
def test_a_refused_launch_is_a_reason_to_fall_back(monkeypatch):
    def refuse(*_):
        raise JitError("too many resources")

    inputs = Engine("cuda", "fast").inputs(1, 2, 100, 200, 128)
    kernel.attention(*inputs)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck.Plan, "run", refuse)
    for call in (lambda: kernel.attention(*inputs), lambda: kernel.self_check("cuda")):
        with pytest.raises(kernel.KernelUnavailable, match="too many resources"):
            call()
