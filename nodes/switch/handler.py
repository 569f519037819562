"""Reads the switch from ComfyUI's settings, and applies it to each prompt as it is queued."""

import json
import logging
import uuid
from pathlib import Path
from typing import Any

import folder_paths

from ...kernel import PRECISIONS, TOLERANCES
from ...kernel.policy import ENGINES
from ..host import running_server
from .plan import OUT_OF_REACH, Plan, plan
from .splice import SplicedPrompt

logger = logging.getLogger(__name__)

# web/switch/settings.js shows these.
ENABLED = "Int8Attention.Switch.Enabled"
CHOICES = {
    "precision": ("Int8Attention.Switch.Precision", "fast", list(PRECISIONS)),
    "sparsity": ("Int8Attention.Switch.Sparsity", "off", ["off", *TOLERANCES]),
    "engine": ("Int8Attention.Switch.Engine", "auto", list(ENGINES)),
}


def register_switch() -> None:
    server = running_server()
    if not hasattr(server, "add_on_prompt_handler"):
        return

    async def register(_: Any) -> None:
        server.add_on_prompt_handler(on_prompt)

    # Once all packs have loaded, so that their handlers see and change the user's own prompt.
    if server.app.on_startup.frozen:
        server.add_on_prompt_handler(on_prompt)
    else:
        server.app.on_startup.append(register)


def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    stored = _stored_settings()
    if stored.get(ENABLED) is not True or "prompt" not in request:
        return request
    if request.get("prompt_id") is None:
        request["prompt_id"] = str(uuid.uuid4())  # as the server would next, and the message has to name it
    try:
        inputs = _node_inputs(stored)
        # ComfyUI would do this next, for a prompt that has a node's former name. 0.3.64 renames none.
        if renames := getattr(running_server(), "node_replace_manager", None):
            renames.apply_replacements(request["prompt"])
        workflow = ((request.get("extra_data") or {}).get("extra_pnginfo") or {}).get("workflow")
        made = plan(request["prompt"], workflow if isinstance(workflow, dict) else None)
        if made.links:
            request["prompt"] = SplicedPrompt(request["prompt"], made.links, inputs)
        message = _message(made, inputs)
    except Exception as error:  # the prompt may be anything, and planning calls other packs' code
        cause = str(error) if isinstance(error, ValueError) else f"it could not be read ({error!r})"
        message = {"served": [], "notes": [], "warnings": [f"The switch left this prompt unchanged: {cause}."]}
    for level, lines in ((logging.INFO, message["notes"]), (logging.WARNING, message["warnings"])):
        for line in lines:
            logger.log(level, "INT8 Attention: %s", line)
    message["prompt_id"] = request["prompt_id"]
    running_server().send_sync("int8_attention.switch", message, request.get("client_id"))
    return request


def _stored_settings() -> dict[str, Any]:
    try:
        return json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except (OSError, ValueError):  # ComfyUI too takes a missing or broken file for the defaults
        return {}


def _node_inputs(stored: dict[str, Any]) -> dict[str, Any]:
    inputs: dict[str, Any] = {"min_tokens": 0}
    for name, (setting, default, choices) in CHOICES.items():
        inputs[name] = stored.get(setting, default)
        if inputs[name] not in choices:
            raise ValueError(f"the setting {setting} is {inputs[name]!r}, and must be one of {', '.join(choices)}")
    return inputs


def _message(made: Plan, inputs: dict[str, Any]) -> dict[str, Any]:
    notes: list[str] = []
    warnings: list[str] = []
    if made.served:
        samplers = ", ".join(f"#{sampler}" for sampler in made.served)
        noun = "sampler" if len(made.served) == 1 else "samplers"
        notes.append(f"The switch serves {noun} {samplers}: {inputs['precision']}, sparsity {inputs['sparsity']}.")
    elif not made.left:
        notes.append("The switch found no sampler in this prompt.")
    for sampler, reason in made.left.items():
        (warnings if reason == OUT_OF_REACH else notes).append(f"The switch left sampler #{sampler} alone: {reason}.")
    return {"served": made.served, "notes": notes, "warnings": warnings}
