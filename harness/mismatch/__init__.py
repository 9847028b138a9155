"""Where two outputs differ. Runs in the worker."""
