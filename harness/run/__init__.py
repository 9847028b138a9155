"""Runs in the parent process: plans the jobs, supervises the worker and gathers the results."""
