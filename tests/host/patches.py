"""Short forms for tests that sample through the INT8 Attention node."""

from collections import Counter

import torch

SLOT = "optimized_attention_override"


def patch(comfy, model, **widgets):
    return comfy.run("Int8Attention", model=model, **{"engine": "reference", **widgets})[0]


def sample(comfy, work, sampling=None, model=None, **widgets):
    """The latent and the summary of one run through the node."""
    latent = stock(work, model=patch(comfy, model or work.model, **widgets), **(sampling or {}))
    return latent, comfy.last_event("summary")


def with_override(model, make):
    """A clone whose slot holds make(inner), where inner(backend, ...) is whatever held it before."""
    clone = model.clone()
    options = clone.model_options["transformer_options"]
    options[SLOT] = make(options.get(SLOT) or (lambda backend, *args, **kwargs: backend(*args, **kwargs)))
    return clone


def stock(work, **sampling):
    latent = work.sample(**sampling)["samples"]
    return torch.cat([part.flatten() for part in latent.unbind()]) if latent.is_nested else latent


def routes(summary):
    """Calls by precision or by the reason that they were declined."""
    counts = Counter()
    for row in summary["int8"] + summary["declined"]:
        counts[row.get("reason") or "sparse " * row["sparse"] + row["precision"]] += row["calls"]
    return dict(counts)


def distance(result, expected):
    return float(torch.dist(result.float(), expected.float()) / expected.float().norm())


def spy(comfy, monkeypatch, spoil=None, name="reference_attention"):
    """Records the keywords of each call of the kernel. `spoil(result, number, keywords)` may damage its result."""
    engine, calls = comfy.module("kernel.policy.engine"), []
    original = getattr(engine, name)

    def attention(*args, **keywords):
        result = original(*args, **keywords)
        if spoil:
            spoil(result[0] if isinstance(result, tuple) else result, len(calls), keywords)
        calls.append(keywords)
        return result

    monkeypatch.setattr(engine, name, attention)
    return calls
