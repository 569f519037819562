"""How two images or latents differ. Needs no ComfyUI."""
