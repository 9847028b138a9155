"""What a fused kernel computes before it quantizes: the values of the option `before`."""

from .base import Transform
from .hadamard import Hadamard
from .rmsnorm import RmsNorm
from .silu_mul import SiluMul

TRANSFORMS: dict[str, Transform] = {"silu-mul": SiluMul(), "rmsnorm": RmsNorm(), "hadamard": Hadamard()}
