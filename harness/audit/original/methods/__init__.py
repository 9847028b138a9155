"""Whether a weight's difference from what it should hold is one that a real method leaves."""
