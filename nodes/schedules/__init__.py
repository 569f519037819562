"""Per-timestep scales: typed lists, calibrated profiles and their files. Nothing here imports ComfyUI."""
