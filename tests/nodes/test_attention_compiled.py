"""The node beside core's TorchCompileModel."""

import pytest
import torch
from host import models
from host.patches import distance, routes, sample, stock


@pytest.fixture
def compiled(comfy):
    """Tiny Flux under TorchCompileModel, and the graphs traced so far. The backend only runs them."""
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    work = models.tiny("flux", depth=1, depth_single_blocks=1)
    yield work, TorchCompileModel.execute(work.model, backend)[0], graphs
    torch.compiler.reset()


@pytest.mark.parametrize("engine", ["reference", pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_node_can_be_added_changed_and_bypassed(comfy, compiled, engine):
    work, model, graphs = compiled
    widgets = {"engine": engine, "min_tokens": 1}
    plain = stock(work, model=model)

    latent, summary = sample(comfy, work, model=model, **widgets)
    assert routes(summary) == {"fast": 8} and 0 < distance(latent, plain) < 0.05

    traced = len(graphs)
    summary = sample(comfy, work, model=model, exact_blocks="-1", precision="accurate", **widgets)[1]
    assert routes(summary) == {"accurate": 4, "listed in exact_blocks": 4}
    assert 0 < traced == len(graphs)

    assert torch.equal(stock(work, model=model), plain)
    assert torch.equal(sample(comfy, work, model=model, **widgets)[0], latent)


def test_a_model_without_the_hook_is_traced_again_only_once(comfy, compiled, monkeypatch):
    work, model, graphs = compiled
    monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", lambda q, *_, **__: q.transpose(1, 2).flatten(2))
    sample(comfy, work, model=model)
    traced = len(graphs)
    assert sample(comfy, work, model=model)[1]["int8_calls"] == 0 and len(graphs) == traced


def test_a_model_that_another_pack_compiled_follows_the_settings_and_settles(comfy, compiled):
    work, _, graphs = compiled
    expected = sample(comfy, work, exact_blocks="-1")[0]
    network = work.model.model.diffusion_model
    network.forward = torch.compile(network.forward, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert routes(sample(comfy, work)[1]) == {"fast": 8}
    traced = len(graphs)
    latent, summary = sample(comfy, work, exact_blocks="-1")
    assert routes(summary) == {"fast": 4, "listed in exact_blocks": 4} and distance(latent, expected) < 1e-3
    assert 0 < traced == len(graphs)


def test_a_window_that_opens_late_reaches_a_compiled_model_with_its_own_backends(comfy, compiled):
    work, model, _ = compiled
    work.model.model.diffusion_model.preferred = type("ComfyAttention", (torch.nn.Module,), {"function": print})()
    assert routes(sample(comfy, work, model=model, start_percent=0.3)[1])["fast"] == 4
