"""Connects a Recorder to each sampler run of a model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules import attention as comfy_attention
from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context

from ..host import send
from ..provenance import History
from ..sampling.hook import SLOT, TALLY
from ..sampling.layers import own_backends
from .attention import AttentionSampler
from .clock import clock_for
from .recorder import Recorder
from .settings import sampler_settings
from .statistics import step_statistics

KEY = "int8_step_timer"
RUNS: History[dict[str, Any]] = History(limit=1024)


@dataclass(eq=False)
class Timer:
    """What an INT8_TIMING link carries: one execution of a timer node."""

    node: str | None
    attention: str = "share"


def attach(model: Any, timer: Timer) -> Any:
    """A clone of the patcher whose sampler runs are timed."""
    timed = model.clone()
    timed.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(keep_run, timer))
    return timed


def keep_run(timer: Timer, executor: Any, noise: Any, latent_image: Any, *args: Any, **kwargs: Any) -> Any:
    """Encloses model loading, so it does not time: it adds the wrapper that does, and sees the final latent."""
    context = get_executing_context()
    figures: dict[str, Any] = {
        "prompt_id": context.prompt_id if context else None,
        "sampler_node": context.node_id if context else None,
        "measured_at": datetime.now().astimezone().isoformat(timespec="seconds"),
        **sampler_settings(executor.class_obj, *args, **kwargs),
    }
    add_wrapper(executor.class_obj, WrappersMP.SAMPLER_SAMPLE, partial(time_run, timer, figures))
    samples = executor(noise, latent_image, *args, **kwargs)
    if "step_ms" in figures:
        RUNS.add(timer, latent_image, samples, figures)
    return samples


def add_wrapper(guider: Any, kind: str, wrapper: Callable[..., Any]) -> None:
    """Adds the outermost wrapper of a kind, for this run only: the guider's options are a copy by now."""
    wrappers = guider.model_options.setdefault("transformer_options", {}).setdefault("wrappers", {})
    others = wrappers.get(kind, {})
    wrappers[kind] = {KEY: [wrapper, *others.pop(KEY, [])], **others}


def time_run(
    timer: Timer,
    figures: dict[str, Any],
    executor: Any,
    guider: Any,
    sigmas: torch.Tensor,
    extra_args: dict[str, Any],
    callback: Callable[..., Any] | None,
    noise: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    figures.update(seed=extra_args.get("seed"), latent_shape=list(noise.shape))

    def show(status: str, step_ms: list[float]) -> None:
        progress = {"status": status, "step_ms": step_ms, "statistics": step_statistics(step_ms)}
        send("steps", timer.node, figures | progress)

    def on_step(*args: Any, **kwargs: Any) -> Any:
        return recorder.step(lambda: callback(*args, **kwargs) if callback else None)

    def on_evaluation(executor: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.timeline.begin_evaluation()
        return executor(*args, **kwargs)

    show("running", [])
    recorder = Recorder(clock_for(noise.device), timer.attention == "stages", partial(show, "running"))
    add_wrapper(guider, WrappersMP.PREDICT_NOISE, on_evaluation)
    options = extra_args["model_options"]["transformer_options"]
    names_backends = any(holder.function for holder in own_backends(guider.inner_model.diffusion_model).values())
    model_calls = itertools.count()  # ComfyUI calls the model on one thread per GPU

    def on_model_call(executor: Any, *args: Any, **kwargs: Any) -> Any:
        next(model_calls)
        if timer.attention == "off":
            return executor(*args, **kwargs)
        return time_attention(recorder.attention, names_backends, executor, *args, **kwargs)

    # Innermost, so that it times what every other node has put in the slot, and hides it from none of them.
    wrappers = options.setdefault("wrappers", {}).setdefault(WrappersMP.APPLY_MODEL, {})
    wrappers.setdefault(KEY, []).append(on_model_call)
    try:
        samples = executor(guider, sigmas, extra_args, on_step, noise, *args, **kwargs)
    except BaseException:  # an interrupt is no Exception
        # The device may be what failed, so it is asked nothing more.
        show("stopped", recorder.timeline.known_ms)
        raise
    tally = options[TALLY]() if TALLY in options else None
    figures.update(recorder.finish(), model_calls=next(model_calls), attention_mode=timer.attention)
    figures.update(routing={**tally.calls(), "density": tally.findings()["density"]} if tally else None)
    show("done", figures["step_ms"])
    return samples


def time_attention(
    sampler: AttentionSampler,
    names_backends: bool,
    executor: Any,
    x: torch.Tensor,
    t: torch.Tensor,
    c_concat: Any,
    c_crossattn: Any,
    control: Any,
    transformer_options: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    previous = transformer_options.get(SLOT)
    if previous or not names_backends:  # ComfyUI uses a checkpoint's own backends only while the slot is free
        transformer_options = {**transformer_options, SLOT: timed_override(sampler, previous)}
    return executor(x, t, c_concat, c_crossattn, control, transformer_options, *args, **kwargs)


def timed_override(sampler: AttentionSampler, previous: Any) -> Callable[..., Any]:
    """Times whatever would have run without it. torch.compile traces straight through, and then nothing is timed."""
    # Without this, an override would turn off the backend's own handling of containers.
    takes_containers: Any = getattr(previous or comfy_attention.optimized_attention, "container_function", None)

    def override(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        backend, arguments = (previous, (func, *args)) if previous else (func, args)
        if torch.compiler.is_compiling():
            return backend(*arguments, **kwargs)
        return sampler.call(sampler.shape_of(args[0], args[1]), backend, arguments, kwargs)

    def container_function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return takes_containers(*args, **kwargs)
        return sampler.call(sampler.shape_of(args[0].peek(), args[1].peek()), takes_containers, args, kwargs)

    timed: Any = like(previous, override)
    if takes_containers:
        timed.container_function = like(takes_containers, container_function)
    return timed


def like(inner: Any, outer: Callable[..., Any]) -> Callable[..., Any]:
    """Where the compiled graph breaks at `inner` anyway, `outer` may run outside it too, at no cost."""
    return torch.compiler.disable(outer) if getattr(inner, "_torchdynamo_disable", False) else outer
