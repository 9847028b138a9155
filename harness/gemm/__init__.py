"""What the worker does with a GEMM: calls it, judges its result, and finds out why that is wrong."""
