"""The `int8-attention` command, and the benchmark that it shares with the Int8Benchmark node."""
