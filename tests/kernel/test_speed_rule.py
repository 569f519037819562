"""The speed rule: on a pretended card whose clock the calls move, and on a real one."""

import itertools
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from int8_attention import kernel
from int8_attention.bench.shapes import SHAPES
from int8_attention.kernel.contract.tiles import choose_tiles
from int8_attention.kernel.policy.takeover import SdpaTakeover
from int8_attention.kernel.runtime import speed_rule, speed_store, speed_trial
from int8_attention.kernel.runtime.cards import card_of
from int8_attention.kernel.runtime.speed_table import limits_for
from int8_attention.kernel.runtime.speeds import Case, Speeds

FLUX = (1, 24, 4608, 4608, 128)
CUDNN_FIRST = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH)


class Pretended:
    """A card on which INT8's main loop has `speed` times stock's rate. At 0.5 it loses where the table takes it."""

    name, capability, multiprocessors, device = "NVIDIA GeForce RTX 4090", 89, 8, torch.device("cpu")

    def __init__(self):
        self.lock, self.now, self.calls, self.speed, self.stock_rate = threading.RLock(), 0.0, [], 0.5, 4e12
        self.capturing, self.free, self.disturb = False, 1 << 30, lambda: 1

    def tiles(self, target, head_dim, precision):
        return choose_tiles(target or "sm_89", head_dim, precision)

    def stock_seconds(self, batch, heads, queries, keys, dim):
        return batch * heads * queries * keys * dim / self.stock_rate

    def our_seconds(self, batch, heads, queries, keys, dim):
        quantizing = batch * heads * (queries + 2 * keys) * dim * 200 / self.stock_rate
        return max(self.stock_seconds(batch, heads, queries, keys, dim) / self.speed + quantizing, 1e-4)

    def launch(self, q, k, v, mask, options, extras):
        self.calls.append((q, mask, options))
        self.now += self.our_seconds(*q.shape[:3], *k.shape[2:]) * self.disturb()

    def sdpa(self, q, k, v, mask):
        self.now += self.stock_seconds(*q.shape[:3], *k.shape[2:])

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: 1e3 * (end.at - event.at))
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def restart(self):
        speed_rule._known.clear()
        self.calls.clear()


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(speed_rule, "_known", {})
    monkeypatch.setattr(speed_store, "cache_directory", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def card(monkeypatch, folder):
    card = Pretended()
    monkeypatch.setattr(speed_rule, "card_of", lambda device: card)
    monkeypatch.setattr(speed_trial, "launch", card.launch)
    monkeypatch.setattr(speed_trial, "_sdpa", card.sdpa)
    monkeypatch.setattr(speed_trial, "monotonic", lambda: card.now)
    monkeypatch.setattr(speed_store, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(speed_store, "find_nvrtc", lambda: SimpleNamespace(version=(13, 0)))
    monkeypatch.setattr(torch.cuda, "Event", card.event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (card.free, 1 << 33))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.capturing)
    return card


def takes_flux(precision="fast", **options):
    return kernel.is_faster("cuda", *FLUX, precision, **options)


def description():
    return speed_rule.describe_rule("cuda", torch.float16, 128, "fast")


@pytest.mark.parametrize("speed", [0.3, 1.0, 1.15, 1.6, 3.0])
def test_it_takes_what_gains_and_leaves_what_does_not(card, speed):
    card.speed = speed
    for shape in SHAPES.values():
        sizes = (shape.batch, shape.heads, shape.queries, shape.keys, shape.head_dim)
        gain, faster = card.stock_seconds(*sizes) / card.our_seconds(*sizes), kernel.is_faster("cuda", *sizes, "fast")
        assert gain >= 0.95 if faster else gain <= 1.15, shape.name


@pytest.mark.parametrize(("speed", "even"), [(0.5, False), (1.05, True)])
def test_a_card_can_be_about_even_without_being_faster(card, speed, even):
    card.speed = speed
    sizes = ("cuda", 1, 12, 32760, 32760, 128, "fast")
    assert not kernel.is_faster(*sizes) and kernel.is_faster(*sizes, least_gain=speed_rule.ABOUT_EVEN) == even


def test_a_call_that_is_over_before_the_launches_are_is_left(card):
    card.speed, card.stock_rate = 3, 2e13
    assert [kernel.is_faster("cuda", 1, heads, 2048, 2048, 128, "fast") for heads in (2, 24)] == [False, True]


def test_calls_that_cannot_gain_are_not_measured(card):
    small = [(2, 10, 65536, 77, 64), (2, 8, 256, 256, 160), (1, 1, 0, 0, 64), (1, 1, 1024, 1024, 64)]
    assert not any(kernel.is_faster("cuda", *sizes, "fast") for sizes in [*small, (*FLUX[:4], 512), (*FLUX[:4], 0)])
    assert not takes_flux(dtype=torch.float64) and not card.calls


def test_a_stored_rule_does_not_move_until_it_is_forgotten(card):
    assert not takes_flux()
    before, card.speed = description(), 2
    card.restart()
    assert not takes_flux() and description() == before and not card.calls
    speed_rule.forget_rule("cuda")
    assert takes_flux()
    assert description().startswith("0.92x at 1,024, 1.26x at 2,048, 1.55x at 4,096, 1.74x at 8,192 tokens, measured")


def test_each_kind_of_call_is_measured_once_as_it_is(card, folder):
    kinds = [{}, {"dtype": torch.float32}, {"precision": "accurate"}, {"masked": True}, {"dense_mask": True}]
    kinds += [{"against_flash": True}, {"backends": CUDNN_FIRST}, {"target": "sm_75"}]
    for kind in kinds:
        assert not takes_flux(**kind)
        q, mask, options = card.calls[0]
        assert (q.dtype, options.target) == (kind.get("dtype", torch.float16), kind.get("target"))
        assert options.precision == kind.get("precision", "fast")
        assert (0 if mask is None else mask.shape[2]) == (1024 if "dense_mask" in kind else "masked" in kind)
        card.calls.clear()
    assert not any(takes_flux(**kind) for kind in kinds) and not card.calls
    assert len(list(folder.iterdir())) == len(kinds)


def test_stock_is_timed_with_the_backends_that_it_was_given(card, monkeypatch):
    seen = set()

    def sdpa(*inputs):
        seen.add(torch.backends.cuda.mem_efficient_sdp_enabled())
        card.sdpa(*inputs)

    monkeypatch.setattr(speed_trial, "_sdpa", sdpa)
    takes_flux(backends=CUDNN_FIRST)
    assert seen == {False} and torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.0"),
        (torch.backends.cudnn, "version", lambda: 1),
        (speed_store, "driver_version", lambda: (14, 0)),
        (speed_store, "find_nvrtc", lambda: SimpleNamespace(version=(14, 0))),
        (speed_store, "sources", dict),
        (Pretended, "name", "NVIDIA GeForce RTX 4080"),
    ],
    ids=["torch", "cuDNN", "driver", "NVRTC", "kernel", "card"],
)
def test_a_new_version_or_card_is_measured_again(card, monkeypatch, owner, name, value):
    assert not takes_flux()
    card.restart()
    card.speed = 2
    monkeypatch.setattr(owner, name, value)
    assert takes_flux() and card.calls


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe\x00", b"[]", b"{}", None])
def test_a_damaged_file_is_measured_again(card, folder, damage):
    takes_flux()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"1024", b"1025") if damage is None else damage)
    card.restart()
    assert not takes_flux() and card.calls and b"1024" in path.read_bytes()


def test_a_cache_that_cannot_be_written_costs_nothing_else(card, folder):
    folder.rmdir()
    folder.write_text("a file in the folder's place")
    assert not takes_flux()


def test_the_first_process_to_store_a_rule_decides(card, monkeypatch):
    def measure(card, case):
        speed_store.write(card, case, Speeds("cuDNN", 0.0, [1024, 2048], [1.0, 1.0], [3.0, 3.0]))
        return speed_trial.measure(card, case)

    monkeypatch.setattr(speed_rule, "measure", measure)
    assert description().startswith("3.00x")


def raising(error):
    def disturb():
        raise error

    return disturb


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"disturb": itertools.cycle([1] * 11 + [2] * 13).__next__}, "noisy"),
        ({"stock_rate": 1e11}, "too slow or too busy"),
        ({"free": 50 << 20}, "memory was full"),
        ({"disturb": raising(torch.OutOfMemoryError())}, "OutOfMemoryError"),
        ({"disturb": raising(kernel.KernelUnavailable("turned off"))}, "KernelUnavailable"),
        ({"disturb": raising(RuntimeError("no execution plans"))}, "RuntimeError"),
    ],
)
def test_a_failed_measurement_leaves_it_to_the_table_until_the_next_start(card, folder, trouble, reason):
    healthy = {name: getattr(card, name) for name in trouble}
    vars(card).update(trouble)
    assert takes_flux() and reason in description() and not list(folder.iterdir())
    vars(card).update(healthy)
    assert takes_flux()
    card.restart()
    assert not takes_flux()


def test_unfused_attention_is_never_timed(card):
    with sdpa_kernel(SDPBackend.MATH):
        assert takes_flux() and "no fused attention" in description() and not card.calls
    assert not takes_flux()


def test_an_interrupt_passes_and_decides_nothing(card):
    card.disturb = raising(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        takes_flux()
    card.disturb = lambda: 1
    assert not takes_flux()


def test_one_hiccup_is_not_noise(card):
    card.disturb = itertools.chain([1] * 60, [9], itertools.repeat(1)).__next__
    assert not takes_flux() and len(card.calls) > 60


def test_a_slow_card_gets_fewer_rounds(card):
    card.stock_rate = 6e11
    assert not takes_flux() and card.now < 1.5 * speed_trial.BUDGET_SECONDS


def test_a_capture_measures_nothing_and_reads_what_is_stored(card):
    card.capturing = True
    assert takes_flux() and not card.calls
    card.capturing = False
    assert not takes_flux()
    card.restart()
    card.capturing = True
    assert not takes_flux()


def test_the_callers_modes_and_random_state_play_no_part(card, monkeypatch):
    def sdpa(q, k, v, mask):
        torch.nn.functional.scaled_dot_product_attention(*[q[:, :1, :1]] * 3)
        card.sdpa(q, k, v, mask)

    monkeypatch.setattr(speed_trial, "_sdpa", sdpa)
    state, overheard = torch.get_rng_state(), []
    takeover = SdpaTakeover()
    takeover.take = overheard.append
    with takeover, torch.inference_mode():
        assert not takes_flux()
    assert not overheard and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("precision", kernel.PRECISIONS)
def test_the_table(card, monkeypatch, precision):
    card.free = 0

    def takers(*shape, built=True, **options):
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: built)
        found = []
        for card.capability in (89, 90, 100):
            found += [card.capability] * kernel.is_faster("cuda", *shape, precision, **options)
        return found

    short = (2, 20, 2048, 2048, 64)
    assert takers(*FLUX) == takers(*short, against_flash=True) == [89, 90]
    assert takers(*FLUX, dense_mask=True) == takers(*short) == takers(*short, backends=CUDNN_FIRST) == [89]
    for no_flash in ({"built": False}, {"masked": True}, {"dtype": torch.float32}):
        assert takers(*short, against_flash=True, **no_flash) == [89]


def test_the_table_knows_the_cards_without_tensor_cores():
    without = ["GeForce GTX 1650 Ti with Max-Q Design", "GeForce GTX 1660 SUPER", "Quadro T2000", "T400 4GB", "MX450"]
    assert not any(limits_for(f"NVIDIA {name}", 75, False) for name in without)
    assert all(limits_for(name, 75, False) for name in ("GeForce RTX 2060", "Tesla T4", "Quadro RTX 4000", "TITAN RTX"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "mask", "backends"),
    [
        (torch.bfloat16, None, ()),
        (torch.float16, None, speed_rule.FLASH_FIRST),
        (torch.float16, "keys", speed_rule.FLASH_FIRST),
        (torch.float16, "dense", ()),
        (torch.float32, None, ()),
    ],
)
def test_a_real_card_is_measured_in_little_memory_and_stored(folder, dtype, mask, backends):
    card, case = card_of("cuda"), Case(dtype, 128, "fast", mask, speed_rule.stock_of(backends))
    state, before = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    speeds = speed_rule.speeds_of(card, case)
    assert isinstance(speeds, Speeds) and speed_store.read(card, case) == speeds, speeds
    assert torch.cuda.max_memory_allocated() - before < speed_trial.MOST_BYTES
    assert torch.cuda.memory_allocated() <= before and torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_a_real_capture_measures_nothing(folder):
    q, graph = torch.zeros(1, 24, 4608, 128, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    kernel.attention(q, q, q)
    with torch.cuda.graph(graph):
        out = kernel.scaled_dot_product_attention(q, q, q)
    graph.replay()
    assert not out.any() and not speed_rule._known and not list(folder.iterdir())
