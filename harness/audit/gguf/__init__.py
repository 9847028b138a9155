"""GGUF, the format of llama.cpp, read as a folder of a transformers model is."""
