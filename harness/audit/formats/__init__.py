"""The formats that an audit reads, one file each."""

from ....backends.errors import UsageError
from ..files.folder import Folder
from .auto_round import AutoRoundReader
from .base import Reader
from .bitsandbytes import BitsandbytesInt8Reader, BitsandbytesReader
from .compressed_tensors import CompressedTensorsReader
from .fp8 import Fp8Reader
from .gpt_oss import GptOssReader
from .gptq import AwqReader, GptqReader, method_of, side_settings
from .mlx import MlxReader
from .modelopt import SIDE_FILE, ModeloptReader
from .quark import QuarkReader
from .torchao import TorchaoReader

_BY_METHOD = {
    "modelopt": ModeloptReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "mxfp4": GptOssReader,
    "bitsandbytes": BitsandbytesReader,
    "gptq": GptqReader,
    "awq": AwqReader,
    "auto-round": AutoRoundReader,
    "quark": QuarkReader,
    "torchao": TorchaoReader,
}


def reader_for(folder: Folder) -> Reader:
    config = folder.config
    settings = (
        config.section("quantization_config")
        or config.section("text_config").section("quantization_config")
        or config.section("compression_config")
    )
    method = (settings.get("quant_method", str) or "").lower()
    method = "auto-round" if method in ("intel/auto-round", "auto_round") else method
    # MLX keeps the section of the model that it converted, and ModelOpt's looks like that of compressed-tensors.
    if folder.architecture.is_of_mlx:
        return MlxReader(folder, config.section("quantization"))
    has_modelopts_config = "quant_algo" in settings.values or (folder.path / SIDE_FILE).exists()
    has_modelopts_names = any("weight_scale_2" in module.tensors for module in folder.modules.values())
    if method.startswith("modelopt") or (has_modelopts_config and (has_modelopts_names or not method)):
        return ModeloptReader(folder, settings)
    if not method and (side := side_settings(folder)):
        settings, method = side, method_of(side)
    if method == "bitsandbytes" and settings.get("load_in_8bit", bool):
        return BitsandbytesInt8Reader(folder, settings)
    if method in _BY_METHOD:
        return _BY_METHOD[method](folder, settings)
    if method:
        raise settings.unknown(f"the quant_method {method}", f"{', '.join(_BY_METHOD)} and MLX's files")
    if settings and any("biases" in module.tensors for module in folder.modules.values()):
        raise config.broken("quantization", "is missing, which is where MLX reads its settings")
    if settings:
        raise settings.broken("quant_method", "is missing")
    if not config.path.exists():
        raise UsageError(f"{config.path}: no such file, so nothing says how the model is quantized")
    if packed := next((module for module in folder.modules.values() if module.is_quantized), None):
        raise config.broken("quantization_config", f"is missing, although {packed.name} is quantized")
    raise UsageError(f"{folder.path}: the model is not quantized; the original goes after --original")
