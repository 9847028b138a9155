"""What each command does once its options are read. These modules import torch, so commands import them late."""
