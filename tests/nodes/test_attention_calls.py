"""Single calls through ComfyUI's own hook, in every form that its models make them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from host.patches import SLOT, distance, routes

B, H, N, M, D = 2, 4, 24, 40, 32


class Run:
    """A sampler run whose model is any function of ComfyUI's attention."""

    def __init__(self, comfy, previous=None, stock_is_flash=False, **settings):
        from comfy.ldm.modules.attention import attention_pytorch

        module = comfy.module("nodes.routing.router")
        self.stock = attention_pytorch
        settings = module.Settings(**{"engine": "reference", **settings})
        self.router = module.Router(settings, None, 0, stock_is_flash=stock_is_flash)
        self.options = {SLOT: previous} if previous else {}
        self.router.install(self.options)

    def model(self, function):
        def executor(x, t, c_concat, c_crossattn, control, options):
            return function(lambda *args, **kwargs: self.stock(*args, transformer_options=options, **kwargs), options)

        (wrapper,) = self.options["wrappers"]["apply_model"]["int8_attention"]
        return wrapper(executor, torch.zeros(1), torch.ones(1), None, None, None, self.options)

    def __call__(self, *args, **kwargs):
        return self.model(lambda attention, _: attention(*args, **kwargs))

    @property
    def routes(self):
        return routes(self.router.tally.as_dict())


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def run(comfy, request):
    run = Run(comfy, engine=request.param, min_tokens=1)
    run.to = {"device": "cuda", "dtype": torch.bfloat16} if request.param == "auto" else {"device": "cpu"}
    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def card(comfy, monkeypatch):
    """Engine "auto" on a pretended card, where the kernel wins on more than 32 keys and is really the reference."""
    kernel = comfy.module("kernel")
    monkeypatch.setattr(kernel, "kernel_name", lambda device, head_dim: "sm_89 mma.sync")
    monkeypatch.setattr(kernel, "attention", kernel.reference_attention)

    def is_faster(device, batch, heads, queries, keys, head_dim, precision, dense_mask=False, against_flash=False):
        return keys > (8 if against_flash else 32) and not dense_mask

    monkeypatch.setattr(kernel, "is_faster", is_faster)
    return kernel


def flat(kv_heads=H, dim=D, keys=M, **to):
    return [torch.randn(B, tokens, heads * dim, **to) for tokens, heads in ((N, H), (keys, kv_heads), (keys, kv_heads))]


def split(tensors):
    return [tensor.unflatten(2, (-1, D)).transpose(1, 2) for tensor in tensors]


def check(run, *args, **kwargs):
    inputs = [tensor.clone() for tensor in args[:3]]
    result, expected = run(*args, **kwargs), run.stock(*args, **kwargs)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert 0 < distance(result, expected) < 0.03
    assert run.routes == {"fast": 1}
    assert all(map(torch.equal, inputs, args))


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
def test_both_layout_flags_by_position(run, skip_reshape, skip_output_reshape):
    tensors = split(flat(**run.to)) if skip_reshape else flat(**run.to)
    check(run, *tensors, H, None, None, skip_reshape, skip_output_reshape)


def test_slices_of_a_fused_projection_with_a_4d_v(run):
    q, k, v = torch.randn(B, N, 3, H, D, **run.to).unbind(2)
    check(run, q.flatten(2), k.flatten(2), v, heads=H)


@pytest.mark.parametrize("skip_reshape", [False, True])
def test_grouped_heads_and_a_scale(run, skip_reshape):
    from comfy import ops

    if not hasattr(ops, "repeat_kv_for_gqa"):
        pytest.skip("this ComfyUI sends no grouped heads")
    tensors = flat(kv_heads=2, **run.to)
    check(run, *(split(tensors) if skip_reshape else tensors), H, skip_reshape=skip_reshape, enable_gqa=True, scale=0.1)


@pytest.mark.parametrize(
    "shape", [(N, M), (1, M), (B, N, M), (B, 1, M), (1, 1, M), (B, 1, 1, M), (1, H, N, M)], ids=str
)
@pytest.mark.parametrize("kind", ["bool", "padding", "weights"])
def test_every_form_of_mask(run, shape, kind):
    mask = torch.randn(shape, **run.to)
    if kind == "bool":
        mask = mask > 0
    elif kind == "padding":
        mask = (mask > 0).to(mask.dtype) * torch.finfo(mask.dtype).min
    check(run, *flat(**run.to), H, mask)


def test_containers_are_consumed_on_either_route(comfy):
    from comfy.ldm.modules import attention

    if not hasattr(attention, "AttentionTensorContainer"):
        pytest.skip("this ComfyUI has no containers")
    tensors, run = split(flat()), Run(comfy)
    expected = run.stock(*tensors, H, skip_reshape=True)
    for int8 in (True, False):
        boxes = [attention.AttentionTensorContainer(tensor) for tensor in tensors]
        error = distance(run(*boxes, H, skip_reshape=True, low_precision_attention=int8), expected)
        assert 0 < error < 0.03 if int8 else error == 0
        assert all(box.tensor is None for box in boxes)


HALF = {"dtype": torch.bfloat16}
DECLINED = [
    ("the model asks for exact attention", HALF, {"low_precision_attention": False}),
    ("the model asks for exact attention", HALF, {"attn_precision": torch.float32}),
    ("the model runs in float32, not fp16 or bf16", {}, {}),
    ("gradients are needed", {**HALF, "requires_grad": True}, {}),
    ("head dim over 256", {**HALF, "dim": 384}, {}),
    ("unknown argument window", HALF, {"window": 3}),
    ("stock attention is faster at this size", {**HALF, "keys": 32}, {}),
    ("stock attention is faster at this size", HALF, {"mask": torch.ones(N, M, dtype=torch.bool)}),
]


@pytest.mark.parametrize(("reason", "inputs", "keywords"), DECLINED)
def test_a_declined_call_equals_stock_and_logs_nothing(comfy, card, caplog, reason, inputs, keywords):
    run, tensors = Run(comfy, engine="auto"), flat(**inputs)
    results = run.model(lambda attention, _: [attention(*tensors, H, **keywords) for _ in range(100)])
    expected = run.stock(*tensors, H, **keywords)
    assert torch.equal(results[-1], expected) and results[-1].requires_grad == expected.requires_grad
    assert run.routes == {reason: 100} and not caplog.records


@pytest.mark.parametrize(("min_tokens", "keys"), [(0, M), (1, 8)])
def test_the_speed_rule_admits_a_call_and_min_tokens_overrides_it(comfy, card, min_tokens, keys):
    run = Run(comfy, engine="auto", min_tokens=min_tokens)
    check(run, *flat(keys=keys, **HALF), H)
    assert run.router.tally.as_dict()["kernels"] == ["sm_89 mma.sync"]


def test_a_call_that_was_too_small_does_not_hold_back_its_neighbours(comfy, card):
    run, tensors = Run(comfy, engine="auto"), flat(**HALF)
    short, dense = (*flat(keys=32, **HALF), H), (*tensors, H, torch.ones(N, M, dtype=torch.bool))
    run.model(lambda attention, _: [attention(*call) for call in (short, dense, (*tensors, H)) * 2])
    assert run.routes == {"fast": 2, "stock attention is faster at this size": 4}


def test_a_masked_call_that_was_too_small_does_not_hold_back_an_unmasked_one(comfy, card):
    run, plain = Run(comfy, stock_is_flash=True, engine="auto"), (*flat(keys=16, **HALF), H)
    masked = (*plain, torch.ones(1, 16, dtype=torch.bool))
    run.model(lambda attention, _: [attention(*call) for call in (masked, plain)])
    assert run.routes == {"fast": 1, "stock attention is faster at this size": 1}


@pytest.mark.parametrize(("stock_is_flash", "masked", "runs"), [(True, False, 1), (True, True, 0), (False, False, 0)])
def test_the_rule_is_that_for_the_backend_which_stock_would_use(comfy, card, stock_is_flash, masked, runs):
    run = Run(comfy, stock_is_flash=stock_is_flash, engine="auto")
    run(*flat(keys=16, **HALF), H, torch.ones(1, 16, dtype=torch.bool) if masked else None)
    assert run.routes.get("fast", 0) == runs


@pytest.mark.parametrize(
    ("first", "built", "expected"),
    [("FLASH_ATTENTION", True, True), ("FLASH_ATTENTION", False, False), ("CUDNN_ATTENTION", True, False)],
)
def test_stock_is_flash_only_where_it_comes_first_and_is_built(comfy, monkeypatch, first, built, expected):
    order = [getattr(torch.nn.attention.SDPBackend, first), torch.nn.attention.SDPBackend.MATH]
    monkeypatch.setattr("comfy.ops.SDPA_BACKEND_PRIORITY", order, raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: built)
    assert comfy.module("nodes.patching").stock_is_flash() is expected


def test_calls_that_are_too_small_still_count_as_blocks(comfy):
    run = Run(comfy, min_tokens=N + 1, exact_blocks=comfy.module("nodes.routing.blocks").BlockList.parse("2"))
    small, large = flat(keys=N), [torch.randn(B, M, H * D)] * 3
    run.model(lambda attention, _: [attention(*tensors, H) for tensors in (small, small, large)])
    assert run.routes == {"shorter than min_tokens": 2, "listed in exact_blocks": 1}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("mixed data types", lambda q, k, v: (q, k, v.half(), H)),
        ("unknown tensor layout", lambda q, k, v: (q, k, v[..., :-1], H)),
        ("unknown form of call", lambda q, k, v: (q, k, v, H, None, None, False, False, "new")),
        ("unknown argument later", lambda q, k, v: (q, k, v, H)),
    ],
)
def test_the_previous_patch_gets_the_call_as_it_arrived(comfy, reason, change):
    run = Run(comfy, previous=lambda backend, *args, **kwargs: (args, kwargs))
    sent, marker = change(*flat()), object()
    extra = {"later": marker} if "later" in reason else {}
    args, kwargs = run(*sent, **extra)
    assert [id(arg) for arg in args] == [id(arg) for arg in sent]
    assert kwargs.keys() == {"transformer_options", "_inside_attn_wrapper", *extra}
    assert kwargs.get("later", marker) is marker and run.routes == {reason: 1}


def test_a_variant_that_fails_its_self_check_is_tried_once(comfy, card, monkeypatch):
    tries = []

    def fail(*args, **kwargs):
        tries.append(1)
        raise card.KernelUnavailable("the self-check failed")

    monkeypatch.setattr(card, "attention", fail)
    run, tensors = Run(comfy, engine="auto"), flat(**HALF)
    assert all(torch.equal(run(*tensors, H), run.stock(*tensors, H)) for _ in range(3))
    assert (len(tries), run.routes) == (1, {"the self-check failed": 3})


def test_of_two_unlike_devices_only_the_old_one_falls_back(comfy, card, monkeypatch):
    def kernel_name(device, head_dim):
        if device.type == "meta":
            raise card.KernelUnavailable("compute capability 6.1 is too old")
        return "sm_89 mma.sync"

    monkeypatch.setattr(card, "kernel_name", kernel_name)
    run = Run(comfy, engine="auto")
    for device in ("meta", "cpu", "meta", "cpu"):
        run(*flat(device=device, **HALF), H)
    assert run.routes == {"fast": 2, "compute capability 6.1 is too old": 2}


def test_a_call_from_outside_the_model_stays_on_stock(comfy):
    run, tensors = Run(comfy), flat()
    assert torch.equal(run.stock(*tensors, H, transformer_options=run.options), run.stock(*tensors, H))
    assert run.routes == {"outside the model's own call": 1}


def test_threads_in_different_blocks_do_not_disturb_each_other(comfy):
    run = Run(comfy, exact_blocks=comfy.module("nodes.routing.blocks").BlockList.parse("1"))
    tensors, in_step = flat(keys=N), threading.Barrier(2, timeout=60)
    expected = run.stock(*tensors, H)

    def model(attention, options):
        exact = []
        for _ in range(3):
            in_step.wait()
            exact.append(torch.equal(attention(*tensors, H), expected))
        return exact

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run.model, [model, model])) == [[False, True, False]] * 2
    assert run.routes == {"fast": 4, "listed in exact_blocks": 2}
