"""What to compute: formats, recipes, blocks, and the tensors that go in and come out. Nothing here rounds."""
