"""Which arithmetic a backend has: the settings of the reference's knobs that reproduce it."""
