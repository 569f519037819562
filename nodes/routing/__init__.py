"""Who runs each attention call, and why. Nothing here imports ComfyUI."""
