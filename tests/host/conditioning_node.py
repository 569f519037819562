"""Copied into a test server's custom_nodes, this stands in for a text encoder."""

import torch


class RandomConditioning:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "make"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls):
        defaults = {"tokens": 16, "width": 4096, "seed": 0}
        return {"required": {name: ("INT", {"default": value, "max": 65536}) for name, value in defaults.items()}}

    def make(self, tokens, width, seed):
        values = torch.randn(1, tokens * width + 768, generator=torch.Generator().manual_seed(seed))
        return ([[values[:, 768:].view(1, tokens, width), {"pooled_output": values[:, :768]}]],)


NODE_CLASS_MAPPINGS = {"RandomConditioning": RandomConditioning}
