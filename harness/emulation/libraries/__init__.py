"""The libraries whose Blackwell kernels have to be built before they can be emulated."""

from .base import EmulatedLibrary
from .flashinfer import EmulatedFlashinfer
from .fouroversix import FourOverSix
from .transformer_engine import EmulatedTransformerEngine

LIBRARIES: tuple[EmulatedLibrary, ...] = (FourOverSix(), EmulatedTransformerEngine(), EmulatedFlashinfer())
