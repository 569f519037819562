"""The node beside the compile nodes. The backend only runs the graphs that it is given."""

import pytest
import torch
from host import families, models
from host.patches import distance, routes, sample, stock

EXACT = "listed in exact_blocks"
BLOCKS = [f"diffusion_model.{name}_blocks.{index}" for name in ("double", "single") for index in range(2)]


@pytest.fixture
def graphs(comfy):
    torch.compiler.reset()
    yield []
    torch.compiler.reset()


@pytest.fixture
def compiled(graphs):
    """Compiles a whole model as core's node does, or some of its modules as KJNodes' do."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph.forward

    def compile_model(model, keys=None, fullgraph=False):
        clone = model.clone()
        options = {"guard_filter_fn": lambda guards: ["transformer_options" not in guard.name for guard in guards]}
        set_torch_compile_wrapper(clone, backend, options, fullgraph=fullgraph, keys=keys)
        return clone

    return compile_model


@pytest.mark.parametrize("keys", [None, BLOCKS], ids=["whole", "blocks"])
@pytest.mark.parametrize("engine", ["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_node_can_be_added_changed_and_bypassed(comfy, compiled, graphs, keys, engine):
    work, widgets, calls = models.tiny("flux"), {"engine": engine, "min_tokens": 1}, []
    model = compiled(work.model, keys)
    model.add_wrapper_with_key("apply_model", "test", lambda run, *a, **k: calls.append(1) or run(*a, **k))
    plain = stock(work, model=model)

    latent, summary = sample(comfy, work, model=model, **widgets)
    assert routes(summary) == {"fast": 16} and 0 < distance(latent, plain) < 0.05 and len(calls) == 8

    traced = len(graphs)
    result, summary = sample(comfy, work, model=model, exact_blocks="1, -1", precision="accurate", **widgets)
    assert routes(summary) == {"accurate": 8, EXACT: 8} and 0 < traced == len(graphs)
    if engine == "reference" and not torch.cuda.is_available():
        assert distance(result, sample(comfy, work, exact_blocks="1, -1", precision="accurate")[0]) < 1e-4

    assert torch.equal(stock(work, model=model), plain)
    assert torch.equal(sample(comfy, work, model=model, **widgets)[0], latent)


def test_with_fullgraph_the_node_stands_aside_and_says_so(comfy, compiled):
    work = models.tiny("flux")
    model = compiled(work.model, BLOCKS, fullgraph=True)
    latent, summary = sample(comfy, work, model=model)
    assert torch.equal(latent, stock(work, model=model))
    assert summary["level"] == "warning" and "Turn fullgraph off" in summary["notes"][0]


@pytest.mark.parametrize(
    ("key", "int8_calls"),
    [("diffusion_model", 0), ("diffusion_model.double_blocks.1", 0), ("diffusion_model.double_blocks.1.img_mlp", 4)],
)
def test_a_pack_may_patch_in_a_module_that_is_one_graph(comfy, graphs, key, int8_calls):
    work, sampling = models.tiny("flux"), {"steps": 1}
    model = work.model.clone()
    model.add_object_patch(key, torch.compile(model.get_model_object(key), backend="eager", fullgraph=True))
    latent, summary = sample(comfy, work, sampling, model=model)
    assert summary["int8_calls"] == int8_calls
    if not int8_calls:
        assert torch.equal(latent, stock(work, model=model, **sampling)) and "fullgraph off" in summary["notes"][0]
    assert sample(comfy, work, sampling)[1]["int8_calls"] == 4  # the same network, without that patch


@pytest.mark.parametrize("keys", [None, [f"diffusion_model.layers.{i}" for i in range(4)]], ids=["whole", "blocks"])
def test_a_compiled_model_that_never_reaches_the_hook(comfy, compiled, keys):
    work = families.workload("ernie")
    model = compiled(work.model, keys)
    stock(work, model=model, steps=1)
    assert routes(sample(comfy, work, {"steps": 2}, model=model, exact_blocks="2")[1]) == {"fast": 6, EXACT: 2}


def test_blocks_that_another_pack_compiled_keep_their_numbers(comfy, graphs):
    work = models.tiny("wan")
    expected = sample(comfy, work, exact_blocks="-1")[0]
    blocks = work.model.model.diffusion_model.blocks
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert routes(sample(comfy, work)[1]) == {"fast": 16}
    traced = len(graphs)
    latent, summary = sample(comfy, work, exact_blocks="-1")
    assert routes(summary) == {"fast": 8, EXACT: 8} and distance(latent, expected) < 0.01
    assert 0 < traced == len(graphs) and summary["blocks"] == [{"number": 1, "name": "blocks.1"}]
