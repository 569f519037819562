"""Sets the switch on a test server, and finds out what it did to a prompt."""

from contextlib import contextmanager

DEFAULTS = {"Enabled": False, "Precision": "fast", "Sparsity": "off", "Engine": "auto"}
# ComfyUI's own nodes that sample a picture, a video or a sound.
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")


def settings(**values):
    return {f"Int8Attention.Switch.{name}": value for name, value in (DEFAULTS | values).items()}


@contextmanager
def switched(server, **values):
    server.request("/settings", settings(**{"Enabled": True, "Engine": "reference", **values}))
    try:
        yield
    finally:
        server.request("/settings", settings())


def times_reached(prompt, class_type):
    """For each sampler that has a model, how many nodes of that type lie on each way to a loader."""

    def counts(node):
        inputs = prompt[node]["inputs"]
        sources = [inputs[name][0] for name in ("guider", "model", "on_true", "on_false") if is_link(inputs.get(name))]
        own = prompt[node]["class_type"] == class_type
        return {own + count for source in sources for count in counts(source)} or {own}

    def is_link(value):
        return isinstance(value, list)

    def has_model(node):
        inputs = prompt[node]["inputs"]
        return has_model(inputs["guider"][0]) if "guider" in inputs else "model" in inputs

    return {node: counts(node) for node in prompt if prompt[node]["class_type"] in SAMPLERS and has_model(node)}
