"""Why one output is wrong."""
