"""The kernels' arithmetic in plain torch. Each file specifies the CUDA source of its name."""
