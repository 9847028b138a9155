"""Backends by name. Naming one imports its adapter; its library is imported only once it is used."""

from functools import cache
from importlib import import_module, metadata
from typing import Any

from .adapters.base import Adapter
from .errors import UsageError, choose, one_line, parse_options
from .function import FunctionBackend
from .protocol import Availability, Quantized, Quantizer, Task
from .reference import Reference
from .spec.recipes import Recipe

ENTRY_POINTS = "samebits.backends"

BUILT_IN = {
    "reference": "reference:Reference",
    "inhouse_triton": "inhouse.triton_backend:InHouseTriton",
    "inhouse_cuda": "inhouse.cuda_backend:InHouseCuda",
    "transformer_engine": "adapters.transformer_engine:TransformerEngine",
    "transformer_engine_ref": "adapters.transformer_engine_ref:TransformerEngineRef",
    "flashinfer": "adapters.flashinfer:Flashinfer",
    "flashinfer_host": "adapters.flashinfer:FlashinferHost",
    "bitsandbytes": "adapters.bitsandbytes:Bitsandbytes",
    "bitsandbytes_cpu": "adapters.bitsandbytes:BitsandbytesCpu",
    "fouroversix_torch": "adapters.fouroversix:FourOverSixTorch",
    "fouroversix_triton": "adapters.fouroversix:FourOverSixTriton",
    "fouroversix_cuda": "adapters.fouroversix:FourOverSixCuda",
    "torchao": "adapters.torchao:Torchao",
    "torchao_triton": "adapters.torchao:TorchaoTriton",
    "paddle": "adapters.paddle:Paddle",
}


class BrokenPlugin:
    """Stands for an entry point that failed to load, so that it is skipped with a reason and stops nothing."""

    device = "any"

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def availability(self) -> Availability:
        return Availability(reason=self._reason)

    def offers(self, recipe: Recipe) -> bool:
        return False

    def declines(self, task: Task) -> str | None:
        return self._reason

    def quantize(self, task: Task) -> Quantized:
        raise NotImplementedError(self._reason)


@cache
def _plugins() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=ENTRY_POINTS) if point.name not in BUILT_IN}


def backend_names() -> list[str]:
    return [*BUILT_IN, *sorted(_plugins())]


def is_function(target: str) -> bool:
    return ":" in target or target.endswith(".py")


def load(spec: str) -> Quantizer:
    """The backend that `NAME[,option=value...]` or `file.py:function[,option=value...]` stands for."""
    target, _, options = spec.partition(",")
    if is_function(target):
        if ":" not in target:
            raise UsageError(f"name the function as well, as in {target}:quantize")
        return FunctionBackend.load(target, options)
    name = choose(target, backend_names(), "backend")
    if name == "reference":
        return Reference(f"{name},{options}" if options else name, options)
    if name not in BUILT_IN:
        parse_options(options, (), name)
        return _load_plugin(name)
    module, _, attribute = BUILT_IN[name].partition(":")
    kind: Any = getattr(import_module(f".{module}", __package__), attribute)
    if not issubclass(kind, Adapter):
        parse_options(options, (), name)
        return kind()
    given = parse_options(options, (*kind.options, "version"), name)
    version = choose(given.pop("version", "supported"), ("supported", "any"), f"{name} version")
    adapter = kind(**given)
    if version == "any":
        adapter.library = adapter.library.of_any_version()
    return adapter


def _load_plugin(name: str) -> Quantizer:
    try:
        backend = _plugins()[name].load()()
    except (Exception, SystemExit) as error:
        return BrokenPlugin(name, f"broken at import: {one_line(error)}")
    if not isinstance(backend, Quantizer):
        members = ("name", "device", "availability", "offers", "declines", "quantize")
        missing = ", ".join(member for member in members if not hasattr(backend, member))
        return BrokenPlugin(name, f"is not a Quantizer: it lacks {missing}")
    return backend
