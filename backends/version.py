"""The package's own version, which the reference and the in-house kernels report as theirs."""

VERSION = "0.1.0"
