"""Backends by name. Naming one imports its adapter; its library is imported only once it is used."""

from functools import cache
from importlib import import_module

from .adapters.base import Adapter
from .base import Backend
from .errors import choose, parse_options
from .function import FunctionBackend
from .plugins import installed_plugins, load_plugin
from .reference.backend import Reference
from .reference.libraries import WITHOUT_ADAPTERS, DialectTable

BUILT_IN = {
    "reference": "reference.backend:Reference",
    "inhouse_triton": "inhouse.triton_backend:InHouseTriton",
    "inhouse_cuda": "inhouse.cuda_backend:InHouseCuda",
    "transformer_engine": "adapters.transformer_engine:TransformerEngine",
    "transformer_engine_ref": "adapters.transformer_engine_ref:TransformerEngineRef",
    "flashinfer": "adapters.flashinfer:Flashinfer",
    "flashinfer_host": "adapters.flashinfer:FlashinferHost",
    "flashinfer_ref": "adapters.flashinfer_ref:FlashinferRef",
    "vllm": "adapters.vllm:Vllm",
    "bitsandbytes": "adapters.bitsandbytes:Bitsandbytes",
    "bitsandbytes_cpu": "adapters.bitsandbytes:BitsandbytesCpu",
    "fouroversix_torch": "adapters.fouroversix:FourOverSixTorch",
    "fouroversix_triton": "adapters.fouroversix:FourOverSixTriton",
    "fouroversix_cuda": "adapters.fouroversix:FourOverSixCuda",
    "torchao": "adapters.torchao:Torchao",
    "torchao_triton": "adapters.torchao:TorchaoTriton",
    "torchao_inference": "adapters.torchao_inference:TorchaoInference",
    "compressed_tensors": "adapters.compressed_tensors:CompressedTensors",
    "modelopt": "adapters.modelopt:Modelopt",
    "mlx": "adapters.mlx:Mlx",
    "gguf": "adapters.gguf:Gguf",
    "paddle": "adapters.paddle:Paddle",
}


def backend_names() -> list[str]:
    return [*BUILT_IN, *sorted(installed_plugins().keys() - BUILT_IN.keys())]


def is_function(target: str) -> bool:
    return ":" in target or target.endswith(".py")


def load(spec: str) -> Backend:
    """The backend that `NAME[,option=value...]` or `file.py:function[,option=value...]` stands for."""
    target, _, options = spec.partition(",")
    if is_function(target):
        return FunctionBackend.load(target, options)
    name = choose(target, backend_names(), "backend")
    if name == Reference.name:
        return Reference(options, library_dialects())
    if name in BUILT_IN:
        return _class_of(name).with_options(options)
    parse_options(options, (), name)
    return load_plugin(name)


def adapters() -> list[type[Adapter]]:
    return [kind for kind in map(_class_of, BUILT_IN) if issubclass(kind, Adapter)]


@cache
def library_dialects() -> dict[str, DialectTable]:
    """By name, what `reference,dialect=NAME` takes up, and where a search for an unknown dialect starts."""
    return {kind.name: kind.dialects for kind in adapters() if kind.dialects} | WITHOUT_ADAPTERS


def library_variables() -> tuple[str, ...]:
    """The prefixes of the environment variables that can change a library's bits."""
    return tuple(prefix for kind in adapters() for prefix in kind.variables)


def _class_of(name: str) -> type[Backend]:
    module, _, attribute = BUILT_IN[name].partition(":")
    return getattr(import_module(f".{module}", __package__), attribute)
