"""Inputs: seeded families, call variations, suites and tensor files."""
