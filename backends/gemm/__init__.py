"""GEMMs, which read quantized tensors: what they compute, what they are given, and the libraries that have them."""
