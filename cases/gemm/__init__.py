"""Seeded operands for GEMMs, made so that the right result is known exactly."""
