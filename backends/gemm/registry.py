"""GEMM backends by name. Naming one imports its adapter; its library is imported only once it is used."""

from importlib import import_module

from ..errors import choose
from ..registry import is_function
from .function import FunctionGemm
from .kernel import Gemm

GEMMS = {
    "torch": "torch:TorchGemm",
    "transformer_engine": "transformer_engine:TransformerEngineGemm",
    "vllm": "vllm:VllmGemm",
    "vllm_machete": "vllm:MacheteGemm",
    "flashinfer": "flashinfer:FlashinferGemm",
    "bitsandbytes": "bitsandbytes:BitsandbytesGemm",
    "torchao": "torchao:TorchaoGemm",
    "fouroversix": "fouroversix:FourOverSixGemm",
    "mlx": "mlx:MlxGemm",
}


def canonical_gemm(spec: str) -> str:
    """A named backend under its proper spelling."""
    target = spec.partition(",")[0]
    return spec if is_function(target) else choose(target, GEMMS, "GEMM backend") + spec.removeprefix(target)


def load_gemm(spec: str) -> Gemm:
    """The backend that `NAME[,option=value...]` or `file.py:function[,option=value...]` stands for."""
    target, _, options = canonical_gemm(spec).partition(",")
    if is_function(target):
        return FunctionGemm.load(target, options)
    module, _, attribute = GEMMS[target].partition(":")
    return getattr(import_module(f".libraries.{module}", __package__), attribute).with_options(options)
