"""Short forms for tests that sample through the INT8 Attention node."""

from collections import Counter

import torch

SLOT = "optimized_attention_override"


def patch(comfy, model, **widgets):
    return comfy.run("Int8Attention", model=model, **{"engine": "reference", **widgets})[0]


def sample(comfy, work, sampling=None, model=None, **widgets):
    """The latent and the summary of one run through the node."""
    latent = work.sample(patch(comfy, model or work.model, **widgets), **(sampling or {}))["samples"]
    return latent, comfy.last_event("summary")


def stock(work, **sampling):
    return work.sample(**sampling)["samples"]


def routes(summary):
    """Calls by precision or by the reason that they were declined."""
    counts = Counter()
    for row in summary["int8"] + summary["declined"]:
        counts[row.get("precision") or row["reason"]] += row["calls"]
    return dict(counts)


def distance(result, expected):
    return float(torch.dist(result.float(), expected.float()) / expected.float().norm())


def spy(comfy, monkeypatch, spoil=None, name="reference_attention"):
    """Records the keywords of each call of the kernel. `spoil(result, number, keywords)` may damage its result."""
    kernel, calls = comfy.module("kernel"), []
    original = getattr(kernel, name)

    def attention(*args, **keywords):
        result = original(*args, **keywords)
        if spoil:
            spoil(result, len(calls), keywords)
        calls.append(keywords)
        return result

    monkeypatch.setattr(kernel, name, attention)
    return calls
