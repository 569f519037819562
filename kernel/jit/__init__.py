"""Compiling with NVRTC, caching on disk and launching through the driver. Knows nothing of attention."""
