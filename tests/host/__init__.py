"""Real ComfyUI and models with random weights, for tests."""
