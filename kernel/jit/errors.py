class JitError(RuntimeError):
    """NVRTC or the driver is missing, or refused. The message says which."""
