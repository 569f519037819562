"""The node beside everything else that has a say in attention. Other packs are played by stand-ins."""

import copy
import functools
import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from host import models
from host.patches import SLOT, distance, patch, routes, sample, stock, with_override

TAKEN, SHORT = "taken by another node", "shorter than min_tokens"


def phrase_weights(inner):
    """Raises three keys, through further channels of Q and K."""

    def override(backend, q, k, v, heads, **kwargs):
        dim = q.shape[-1] // heads
        q, k, v = (torch.nn.functional.pad(x.unflatten(-1, (heads, dim)), (0, 8)) for x in (q, k, v))
        q[..., dim], k[:, 2:5, :, dim] = dim**0.25, math.log(200) * dim**0.25
        result = inner(backend, q.flatten(2), k.flatten(2), v.flatten(2), heads, **kwargs, scale=dim**-0.5)
        return result.unflatten(-1, (heads, -1))[..., :dim].flatten(-2)

    return override


def regions(inner):
    """Gives each half of the queries its own half of the keys, and passes every argument by name."""

    def override(backend, q, k, v, heads, **kwargs):
        halves = [torch.arange(x.shape[1], device=x.device) < x.shape[1] // 2 for x in (q, k)]
        return backend(q=q, k=k, v=v, heads=heads, mask=halves[0][:, None] == halves[1], **kwargs)

    return override


def two_prompts(inner):
    """Mixes the results of two calls."""

    def override(backend, q, k, v, heads, **kwargs):
        return 2 * inner(backend, q, k, v, heads, **kwargs) - inner(backend, q, k[:, :4], v[:, :4], heads, **kwargs)

    return override


def sparse(inner):
    """Computes self-attention itself, and hands on the rest."""

    def override(backend, q, k, v, *args, **kwargs):
        return v.clone() if q.shape == k.shape else inner(backend, q, k, v, *args, **kwargs)

    return override


@pytest.fixture
def lossy(comfy):
    """An 8-bit backend under core's name for Sage, with the number of keys in each of its calls."""
    from comfy.ldm.modules import attention

    @attention.wrap_attn
    def attention_sage(q, k, v, *args, **kwargs):
        attention_sage.keys.append(k.shape[1])
        rounded = (x.to(torch.float8_e5m2).to(x.dtype) for x in (q, k, v))
        return attention.attention_pytorch(*rounded, *args, **kwargs)

    attention_sage.keys = []
    return attention_sage


@pytest.fixture(params=["core's node", "KJNodes", "command line"])
def choose(request, lossy, monkeypatch):
    """Puts a model on the lossy backend."""

    def attention_override_sage(func, *args, **kwargs):
        return lossy.__wrapped__(*args, **kwargs)

    def on_lossy(model):
        clone = model.clone()
        if request.param == "KJNodes":
            clone.model_options["transformer_options"][SLOT] = attention_override_sage
        elif request.param == "command line":
            monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", lossy)
        elif hasattr(clone, "set_model_optimized_attention"):
            clone.set_model_optimized_attention(lossy)
        else:
            pytest.skip("this ComfyUI has no backend node")
        return clone

    return on_lossy


@pytest.fixture(scope="module")
def wan(comfy):
    return models.tiny("wan", dtype=torch.float32)  # bf16's own rounding would blur the effects


def keeps_effect(result, wanted, plain):
    return distance(plain, wanted) > 0.02 and 0 < distance(result, wanted) < distance(plain, wanted) / 4


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("make", "calls"), [(phrase_weights, 16), (regions, 16), (two_prompts, 32)])
def test_a_patch_keeps_its_effect_and_its_attention_runs_in_int8(comfy, wan, make, calls, ours_first):
    model = with_override(patch(comfy, wan.model), make) if ours_first else patch(comfy, with_override(wan.model, make))
    assert keeps_effect(stock(wan, model=model), stock(wan, model=with_override(wan.model, make)), stock(wan))
    assert routes(comfy.last_event("summary")) == {"fast": calls}


@pytest.mark.parametrize("scope", ["AllConditioning", "HookedOnly"])
@pytest.mark.parametrize("timed", [False, True])
def test_a_patch_on_the_conditioning_keeps_its_effect(comfy, wan, scope, timed):
    from comfy import hooks

    group = hooks.HookGroup()
    group.add(hooks.TransformerOptionsHook({SLOT: regions(None)}, hooks.EnumHookScope[scope]))
    hooked = replace(wan, positive=hooks.set_hooks_for_conditioning(wan.positive, group))
    model = comfy.run("Int8StepTimer", model=wan.model)[0] if timed else wan.model
    wanted = stock(hooked, cfg=2.0)
    assert torch.equal(stock(hooked, model=model, cfg=2.0), wanted)
    latent, summary = sample(comfy, hooked, {"cfg": 2.0}, model=model)
    assert keeps_effect(latent, wanted, stock(wan, cfg=2.0)) and routes(summary).keys() == {"fast"}


def test_a_patch_that_computes_attention_itself_wins_and_is_named(comfy, wan):
    model = with_override(wan.model, sparse)
    latent, summary = sample(comfy, wan, model=model, exact_blocks="-1")
    assert keeps_effect(latent, stock(wan, model=model), stock(wan))
    assert routes(summary) == {TAKEN: 8, "fast": 4, "listed in exact_blocks": 4}
    assert summary["notes"][-1].endswith("keeps those calls: sparse.override.")


@pytest.mark.parametrize(("part", "named"), [(".self_attn", "blocks.self_attn"), ("", "blocks")])
def test_attention_that_never_reaches_the_node_is_counted_and_named(comfy, part, named):
    work = models.tiny("wan")
    model = work.model.clone()
    model.add_object_patch(f"diffusion_model.blocks.1{part}.forward", lambda x, *_, **__: x)
    summary = sample(comfy, work, {"steps": 2}, model=model)[1]
    assert summary["level"] == "warning" and not summary["share_is_known"] and "%" not in summary["text"]
    assert summary["declined_calls"] == 2 and f"not known: {named} (2). Remove" in summary["notes"][0]


@pytest.mark.parametrize("where", ["ffn", "self_attn.q"])
@pytest.mark.parametrize("same_network", [False, True])
def test_a_stock_model_sampled_inside_a_patched_one_stays_stock(comfy, wan, where, same_network):
    inner, got = wan if same_network else models.tiny("wan"), []
    wanted = stock(inner, steps=1)

    def sample_inside(*_):
        hook.remove()
        got.append(stock(inner, steps=1))

    hook = wan.model.model.diffusion_model.blocks[0].get_submodule(where).register_forward_hook(sample_inside)
    summary = sample(comfy, wan, {"steps": 1}, exact_blocks="0")[1]
    assert torch.equal(got[0], wanted) and routes(summary) == {"listed in exact_blocks": 2, "fast": 2}


@pytest.mark.parametrize("target", ["module", "class"])
def test_a_pack_that_patches_a_block_while_the_model_runs_keeps_its_effect(comfy, target):
    def with_lazy_patch():
        work = models.tiny("wan", dtype=torch.float32)
        block, done = work.model.model.diffusion_model.blocks[1], []

        def patch_once(executor, *args, **kwargs):
            assert done or "context" in inspect.signature(block.forward).parameters
            if not done and target == "module":
                forward = block.forward
                block.forward = lambda x, **kwargs: forward(2 * x, **kwargs)
            elif not done:
                forward = type(block).forward
                block.__class__ = type("Louder", (type(block),), {"forward": lambda b, x, **k: forward(b, 2 * x, **k)})
            done.append(True)
            return executor(*args, **kwargs)

        work.model.add_wrapper_with_key("diffusion_model", "test", patch_once)
        return work

    wanted, work = stock(with_lazy_patch()), with_lazy_patch()
    assert distance(wanted, stock(models.tiny("wan", dtype=torch.float32))) > 0.02
    assert torch.equal(sample(comfy, work, min_tokens=999)[0], wanted) and torch.equal(stock(work), wanted)
    assert routes(sample(comfy, work, exact_blocks="-1")[1]) == {"fast": 8, "listed in exact_blocks": 8}


def test_a_pack_may_copy_the_options_deeply(comfy, wan):
    def on_a_copy(apply_model, call):
        return apply_model(call["input"], call["timestep"], **copy.deepcopy(call["c"]))

    model = wan.model.clone()
    model.set_model_unet_function_wrapper(on_a_copy)
    model = comfy.run("Int8StepTimer", model=patch(comfy, model))[0]
    for _ in range(2):
        wan.sample(model)
        assert routes(comfy.last_event("summary")) == {"fast": 16}


def test_a_patch_never_runs_under_the_sdpa_takeover(comfy, wan):
    def make(inner):
        def override(backend, *args, **kwargs):
            assert not torch.overrides.has_torch_function(args[:3])
            return inner(backend, *args, **kwargs)

        return override

    assert routes(sample(comfy, wan, model=with_override(wan.model, make))[1]) == {"fast": 16}


def test_an_unknown_function_in_cores_backend_setter_wins(comfy, wan):
    from comfy.ldm.modules.attention import attention_pytorch

    def softer(q, *args, **kwargs):
        return attention_pytorch(q / 2, *args, **kwargs)

    model = wan.model.clone()
    if not hasattr(model, "set_model_optimized_attention"):
        pytest.skip("this ComfyUI has no backend node")
    model.set_model_optimized_attention(softer)
    latent, summary = sample(comfy, wan, model=model)
    assert torch.equal(latent, stock(wan, model=model)) and "softer" in summary["notes"][0]


@pytest.mark.parametrize("make", [None, regions])
def test_a_function_that_a_pack_put_in_the_models_module_wins(comfy, wan, monkeypatch, make):
    from comfy.ldm.modules import attention

    @attention.wrap_attn
    def softer(q, *args, **kwargs):
        return attention.attention_pytorch(q / 2, *args, **kwargs)

    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", softer)
    model = with_override(wan.model, make) if make else wan.model
    latent, summary = sample(comfy, wan, model=model)
    assert torch.equal(latent, stock(wan, model=model))
    assert routes(summary) == {TAKEN: 16} and summary["notes"][0].endswith("softer.")


def test_a_pack_may_call_the_hook_from_another_thread(comfy, wan, monkeypatch):
    from comfy.ldm.modules.attention import attention_pytorch

    expected = sample(comfy, wan)[0]
    with ThreadPoolExecutor(1) as pool:
        elsewhere = functools.partial(pool.submit, torch.inference_mode()(attention_pytorch))
        monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", lambda *a, **k: elsewhere(*a, **k).result())
        assert torch.equal(sample(comfy, wan)[0], expected)


def test_a_patch_that_retakes_the_slot_at_every_step_is_entered_once_a_call(comfy, wan):
    installed, entries = set(), []

    def retake(patcher, timestep, model_options=None):
        options = (model_options or patcher.model_options)["transformer_options"]
        if (found := options.get(SLOT)) not in installed:
            theirs = sparse(found or (lambda backend, *args, **kwargs: backend(*args, **kwargs)))
            options[SLOT] = lambda *args, **kwargs: entries.append(1) or theirs(*args, **kwargs)
            installed.add(options[SLOT])

    model = wan.model.clone()
    model.add_callback("on_prepare_state", retake)
    summary = sample(comfy, wan, model=comfy.run("Int8StepTimer", model=model)[0])[1]
    assert routes(summary) == {TAKEN: 8, "fast": 8} and (len(entries), len(installed)) == (16, 1)


def test_a_patch_that_takes_the_slot_inside_the_model_call_keeps_its_effect(comfy, wan):
    def take_slot(executor, *args, **kwargs):
        options = next(arg for arg in args if isinstance(arg, dict))
        options[SLOT] = phrase_weights(options.get(SLOT) or (lambda backend, *a, **k: backend(*a, **k)))
        return executor(*args, **kwargs)

    model = wan.model.clone()
    model.add_wrapper_with_key("diffusion_model", "test", take_slot)
    latent, summary = sample(comfy, wan, model=model)
    assert keeps_effect(latent, stock(wan, model=model), stock(wan)) and routes(summary) == {"fast": 16}


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_chosen_backend_is_replaced_and_gets_the_declined_calls(comfy, wan, lossy, choose, ours_first):
    ours = functools.partial(patch, comfy, min_tokens=72)
    wan.sample(choose(ours(wan.model)) if ours_first else ours(choose(wan.model)))
    summary = comfy.last_event("summary")
    assert lossy.keys == [16] * 8 and f"(fast: 8), 8 declined ({SHORT}: 8 on sage)" in summary["text"]


def test_a_backend_that_a_patch_hands_its_calls_to_is_replaced_too(comfy, wan, lossy, choose):
    model = with_override(with_override(choose(wan.model), two_prompts), phrase_weights)
    wanted = stock(wan, model=model)
    lossy.keys.clear()
    assert routes(sample(comfy, wan, model=model, min_tokens=72)[1]) == {"fast": 8, SHORT: 24} and 72 not in lossy.keys
    assert torch.equal(sample(comfy, wan, model=model, min_tokens=999)[0], wanted)
    assert torch.equal(stock(wan, model=model), wanted)


@pytest.mark.parametrize("widgets", [{"exact_blocks": "0-1", "min_tokens": 72}, {"max_error": 1e-6}], ids=str)
def test_exact_means_pytorchs_attention_whatever_backend_was_chosen(comfy, wan, lossy, choose, widgets):
    plain = stock(wan)
    latent, summary = sample(comfy, wan, model=choose(wan.model), **widgets)
    assert torch.equal(latent, plain) and not lossy.keys
    assert {row["backend"] for row in summary["declined"]} == {"pytorch"}


@pytest.fixture
def own_backend(comfy, monkeypatch):
    """A Wan whose LoRA chooses the backend of one layer, as ComfyUI after 0.33 allows, and that backend's calls."""
    from comfy.ldm.modules.attention import attention_pytorch

    class ComfyAttention(torch.nn.Module):
        function = None

    def attention_comfy_kitchen_sol(*args, tau, **kwargs):
        calls.append(1)
        return tau * attention_pytorch(*args, **kwargs)

    def hook(*args, transformer_options, **kwargs):
        backend = running[-1].comfy_attention.function
        if SLOT in transformer_options or backend is None:
            return attention_pytorch(*args, transformer_options=transformer_options, **kwargs)
        return backend(*args, **kwargs)

    work, calls, running, chosen = models.tiny("wan"), [], [], ComfyAttention()
    for block in work.model.model.diffusion_model.blocks:
        for layer in (block.self_attn, block.cross_attn):
            layer.comfy_attention = ComfyAttention()
            layer.register_forward_pre_hook(lambda layer, _: running.append(layer))
    chosen.function = functools.partial(attention_comfy_kitchen_sol, tau=1.5)
    work.model.add_object_patch("diffusion_model.blocks.1.self_attn.comfy_attention", chosen)
    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", hook)
    return work, calls


@pytest.mark.parametrize("widgets", [{"min_tokens": 999}, {"end_percent": 0.0}], ids=str)
def test_a_declined_call_runs_on_the_checkpoints_own_backend(comfy, own_backend, widgets):
    work, calls = own_backend
    latent, summary = sample(comfy, work, **widgets)
    assert len(calls) == 4 and torch.equal(latent, stock(work))
    assert "4 on comfy_kitchen_sol" in summary["text"] and summary["warnings"] == 0


def test_the_checkpoints_sparse_backend_is_replaced_with_a_warning(comfy, own_backend):
    work, calls = own_backend
    summary = sample(comfy, work)[1]
    assert not calls and summary["level"] == "warning" and "own sparse attention" in summary["notes"][0]


def test_the_timer_leaves_the_checkpoint_its_own_backend(comfy, own_backend):
    work, calls = own_backend
    latent = stock(work, model=comfy.run("Int8StepTimer", model=work.model)[0])
    assert len(calls) == 4 and torch.equal(latent, stock(work))
