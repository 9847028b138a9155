"""The libraries whose Blackwell kernels have to be built before they can be emulated."""

from .base import Library
from .flashinfer import Flashinfer
from .fouroversix import FourOverSix
from .transformer_engine import TransformerEngine

LIBRARIES: tuple[Library, ...] = (FourOverSix(), TransformerEngine(), Flashinfer())
