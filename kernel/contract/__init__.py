"""What the kernels and the reference must agree on: tiles, structs, masks and checks."""
