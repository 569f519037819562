"""Copied into a test server's custom_nodes, this stands in for a VAE."""


class StandInDecode:
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def decode(self, samples):
        return (samples["samples"][:, :3].movedim(1, -1).flatten(0, -4).sigmoid(),)


NODE_CLASS_MAPPINGS = {"StandInDecode": StandInDecode}
