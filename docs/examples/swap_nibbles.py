"""Swaps the two codes in each byte of one tensor, in place: swap_nibbles.py FILE TENSOR"""

import sys

from safetensors.torch import load_file, save_file

file, name = sys.argv[1:]
tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
tensors[name] = (tensors[name] << 4) | (tensors[name] >> 4)
save_file(tensors, file, {"format": "pt"})
