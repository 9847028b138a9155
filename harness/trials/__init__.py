"""Runs in the worker: holds the backends and one input, and has one file for each kind of check."""
