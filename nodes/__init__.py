"""The ComfyUI nodes, one to a file. `extension` lists them."""
