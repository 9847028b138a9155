"""This computer: its GPU, its installed libraries, and the compiler for our CUDA sources."""
