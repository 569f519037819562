"""INT8 attention for WanVideoWrapper, a pack with its own model type and sampler."""
