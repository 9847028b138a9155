"""Differential conformance tests for low-precision quantizers. The public functions are in `samebits.harness`."""
