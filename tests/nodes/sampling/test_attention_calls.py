"""Single calls through ComfyUI's own hook, in every form that its models make them."""

import weakref

import pytest
import torch
from host.patches import distance, routes

B, H, N, M, D = 2, 4, 24, 40, 32


class Run:
    """One model call, in a model without blocks, with `found` in the slot."""

    def __init__(self, comfy, found=None, **settings):
        from comfy.ldm.modules.attention import attention_pytorch

        policy, hook = comfy.module("kernel.policy"), comfy.module("nodes.sampling.hook")
        self.stock = attention_pytorch
        self.policy = policy.Policy(policy.Settings(**{"engine": "reference", **settings}))
        self.tally = self.policy.tally
        cursor = hook.Cursor(hook.Layers(torch.nn.Module(), [], False), self, policy.Site())
        self.options = {hook.SLOT: hook.Slot(found, cursor, set()).override()}

    def attend(self, site, place, call, backend):
        return self.policy.attend(site, call, backend)

    def __call__(self, *args, **kwargs):
        return self.stock(*args, transformer_options=self.options, **kwargs)

    @property
    def routes(self):
        return routes(self.policy.tally.calls())


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def run(comfy, request):
    run = Run(comfy, engine=request.param, min_tokens=1)
    run.to = {"device": "cuda", "dtype": torch.bfloat16} if request.param == "auto" else {"device": "cpu"}
    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


def chosen(backend):
    """What core's backend node puts in the slot."""
    from comfy.model_patcher import ModelPatcher

    if not hasattr(ModelPatcher, "set_model_optimized_attention"):
        pytest.skip("this ComfyUI has no backend node")
    patcher = ModelPatcher(torch.nn.Module(), "cpu", "cpu")
    patcher.set_model_optimized_attention(backend)
    return patcher.model_options["transformer_options"]["optimized_attention_override"]


@pytest.mark.parametrize("place", ["slot", "command line"])
def test_a_lean_backend_can_still_free_the_inputs_of_a_declined_call(comfy, monkeypatch, place):
    from comfy.ldm.modules import attention

    def attention_comfy_kitchen_int8(*args, **kwargs):
        raise AssertionError("the containers were unpacked")

    def lean(*args, **kwargs):
        taken = [weakref.ref(box.take()) for box in args[:3]]
        return [tensor() for tensor in taken]

    backend = attention.wrap_attn(attention_comfy_kitchen_int8)
    backend.container_function = lean
    found = chosen(backend)
    if place == "command line":
        monkeypatch.setattr(attention, "optimized_attention", backend)
    run = Run(comfy, found if place == "slot" else None, min_tokens=N)
    run.stock = backend
    still_alive = run(*map(attention.AttentionTensorContainer, flat(keys=8)), H)
    assert still_alive == [None] * 3
    assert run(*map(attention.AttentionTensorContainer, flat()), H).shape == (B, N, H * D)
    assert run.routes == {"shorter than min_tokens": 1, "fast": 1}
    assert run.policy.tally.calls()["declined"][0]["backend"] == "comfy_kitchen_int8"


@pytest.mark.parametrize(
    ("reason", "inputs", "keywords"),
    [
        ("the model asks for exact attention", {}, {"low_precision_attention": False}),
        ("the model asks for exact attention", {}, {"attn_precision": torch.float32}),
        ("the model asks for exact attention", {}, {"attn_precision": torch.float32, "mask": torch.zeros(N, M)}),
        ("needs gradients or dropout", {"requires_grad": True}, {}),
        ("head dim over 256", {"dim": 384}, {}),
        ("unknown argument window", {}, {"window": 3}),
    ],
)
def test_a_declined_call_equals_stock_and_logs_nothing(comfy, caplog, reason, inputs, keywords):
    run, tensors = Run(comfy), flat(**inputs)
    result, expected = run(*tensors, H, **keywords), run.stock(*tensors, H, **keywords)
    assert torch.equal(result, expected) and result.requires_grad == expected.requires_grad
    assert run.routes == {reason: 1} and not caplog.records


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("mixed data types", lambda q, k, v: (q, k, v.half(), H)),
        ("unknown tensor layout", lambda q, k, v: (q, k, v[..., :-1], H)),
        ("unknown form of call", lambda q, k, v: (q, k, v, H, None, None, False, False, "new")),
        ("unknown form of call", lambda q, k, v: (q, k, v, H, "a block mask")),
        ("unknown argument later", lambda q, k, v: (q, k, v, H)),
    ],
)
def test_the_chosen_backend_gets_a_declined_call_as_it_arrived(comfy, reason, change):
    def attention_override_sage(func, *args, **kwargs):
        return args, kwargs

    run, sent, marker = Run(comfy, attention_override_sage), change(*flat()), object()
    extra = {"later": marker} if "later" in reason else {}
    args, kwargs = run(*sent, **extra)
    assert [id(arg) for arg in args] == [id(arg) for arg in sent]
    assert kwargs.keys() == {"transformer_options", "_inside_attn_wrapper", *extra}
    assert kwargs.get("later", marker) is marker and run.routes == {reason: 1}


def test_the_speed_rule_is_given_comfyuis_order_of_backends(comfy, monkeypatch):
    order = [torch.nn.attention.SDPBackend.CUDNN_ATTENTION, torch.nn.attention.SDPBackend.MATH]
    monkeypatch.setattr("comfy.ops.SDPA_BACKEND_PRIORITY", order, raising=False)
    assert comfy.module("nodes.patching").stock_backends() == tuple(order)


def test_other_packs_find_the_backend_by_name_and_no_default_changes(comfy, monkeypatch):
    from comfy.ldm.modules import attention

    backend, tensors = attention.get_attention_function("int8"), flat(dtype=torch.bfloat16)
    expected = attention.attention_pytorch(*tensors, H)
    assert attention.optimized_attention is attention.attention_pytorch and torch.equal(backend(*tensors, H), expected)

    policy = comfy.module("kernel.policy")
    on_a_card = policy.Policy(policy.Settings(engine="reference", max_error=0))
    monkeypatch.setattr(comfy.module("nodes.sampling.backend"), "_policy", on_a_card)
    assert 0 < distance(backend(*tensors, H, transformer_options={}), expected) < 0.03
    assert torch.equal(backend(*tensors, H, low_precision_attention=False), expected)


@pytest.mark.gpu
def test_the_registered_backend_runs_the_kernel(comfy):
    from comfy.ldm.modules import attention

    tensors = torch.randn(3, 1, 8192, 8 * 128, device="cuda", dtype=torch.bfloat16).unbind()
    result = attention.get_attention_function("int8")(*tensors, 8)
    assert 0 < distance(result, attention.attention_pytorch(*tensors, 8)) < 0.05
