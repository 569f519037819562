"""Benchmarks of the nodes inside ComfyUI, which they import only when they run: `python bench/comfyui --help`."""
