"""What to compute: formats, recipes, blocks, and the tensors that go in and come out. Nothing here rounds."""

from .quantized import Quantized
from .recipes import Recipe
from .task import Task

__all__ = ["Quantized", "Recipe", "Task"]
