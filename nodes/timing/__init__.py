"""Step timing. Only hooks.py needs ComfyUI."""
