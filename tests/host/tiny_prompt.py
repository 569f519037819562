"""Rewrites a real workflow's prompt, so that it samples a tiny model and needs no model file."""

STAND_INS = {
    **dict.fromkeys(["UNETLoader", "CheckpointLoaderSimple"], "StandInModel"),
    **dict.fromkeys(["CLIPTextEncode", "MiniMaxH3ImageToVideo", "TextEncodeQwenImageEditPlus"], "StandInPrompt"),
    **dict.fromkeys(["VAEDecode", "VAEDecodeTiled"], "StandInDecode"),
    "LTXVEmptyLatentAudio": "StandInAudio",
    "LTXVLatentUpsampler": "StandInUpscale",
    "VAEEncode": "StandInLatent",
    "VAELoader": "StandInWanVae",
}
PASSED_ON = {"LoraLoaderModelOnly": "model", "LTXVImgToVideoInplace": "latent"}
SMALLER = {"width": 64, "height": 64, "length": 9, "steps": 3, "engine": "reference"}


def shrink(prompt, family):
    """In place. Samplers, guiders, model patches and the links between them stay."""
    for node in prompt.values():
        inputs = node["inputs"]
        if stand_in := STAND_INS.get(node["class_type"]):
            kept = {"samples": inputs["samples"]} if "samples" in inputs else {"family": family}
            node.update(class_type=stand_in, inputs=kept)
        elif passed := PASSED_ON.get(node["class_type"]):
            node.update(class_type=f"StandInSame{passed.title()}", inputs={"value": inputs[passed]})
        elif "start_at_step" not in inputs:  # two samplers that share a schedule keep its steps
            inputs.update({key: SMALLER[key] for key in SMALLER.keys() & inputs})
            inputs.pop("audio", None)
            if node["class_type"] == "ManualSigmas":
                inputs["sigmas"] = "0.9, 0.5, 0.0"
    return prompt
