"""The reference as a backend."""

from collections.abc import Mapping

from torch import Tensor

from ..base import Backend
from ..errors import choose, parse_options
from ..machine.library import Availability
from ..spec import Quantized, Recipe, Task
from ..version import VERSION
from . import dequantize, quantize
from .dialects import every_knob, knobs_for, without_defects
from .knobs import Dialect
from .libraries import DialectTable, dialect_from

_AROUND = "experts=none|masked|offsets,before=none|silu-mul|rmsnorm|hadamard"
_FLOATS = f"{_AROUND},rounding=nearest|stochastic"


class Reference(Backend):
    """Its options are `dialect=LIBRARY` and any knob, as in `scale-floor=2^-6`."""

    name = "reference"
    device = "any"
    trusted = True
    may_use_blackwell = False
    offered = (
        "nvfp4:rule=static6|static4|mse|mae|absmax,block=1x16|16x16|16x1,bound=448|256,scale=dynamic|given|none|row,"
        + _FLOATS,
        f"mxfp4:rule=floor|rceil|ceil|even,block=1x32|32x1,{_FLOATS}",
        f"mxfp6:rule=floor|rceil|ceil|even,element=e2m3|e3m2,block=1x32|32x1,{_FLOATS}",
        f"mxfp8:rule=floor|rceil|ceil|even,element=e4m3|e5m2,block=1x32|32x1,{_FLOATS}",
        f"fp8:block=*,pow2=false|true,element=e4m3|e5m2|e4m3fnuz|e5m2fnuz,bound=*,scale=dynamic|given,{_FLOATS}",
        f"int8:rule=absmax|centered|minmax,block=*,scale=dynamic|given,{_AROUND}",
        f"int4:rule=absmax|centered|minmax,block=*,scale=dynamic|given,{_AROUND}",
        "fp8-experts:pow2=false|true",
        "codebook:map=*,block=*,nested=false|true",
    )

    def __init__(self, options: str, libraries: Mapping[str, DialectTable]) -> None:
        if options:
            self.name = f"{self.name},{options}"
        choices: dict[str, list[str]] = {"dialect": list(libraries)}
        for knob in every_knob():
            choices.setdefault(knob.name, []).extend(knob.choices)
        self._knobs = {
            key: value if value in choices[key] else choose(value, choices[key], f"reference {key}")
            for key, value in parse_options(options, choices, "reference").items()
        }
        self._library = libraries.get(self._knobs.pop("dialect", ""), {})

    def availability(self) -> Availability:
        return Availability(VERSION)

    def offers(self, recipe: Recipe) -> bool:
        """Not a recipe for which its options would be passed over, since it would then be the plain reference."""
        knobs = knobs_for(recipe)
        bearing = {name: value for name, value in self._knobs.items() if name in knobs}
        if self._knobs and not (bearing and all(value in knobs[name].choices for name, value in bearing.items())):
            return False
        return super().offers(recipe)

    def dialect(self, recipe: Recipe, device: str) -> Dialect:
        return without_defects(recipe, dialect_from(self._library, recipe, device)) | self._knobs

    def quantize(self, task: Task) -> Quantized:
        return quantize(task, self.dialect(task.recipe, task.x.device.type))

    def dequantize(self, task: Task, quantized: Quantized) -> Tensor:
        return dequantize(task, quantized)
