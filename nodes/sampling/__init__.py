"""Puts the attention policy into a ComfyUI sampler run, and says afterwards what became of the calls."""
