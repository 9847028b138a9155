"""A model's folder as it lies on disk: its tensors, its config, and what their names say."""
