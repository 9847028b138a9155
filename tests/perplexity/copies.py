"""Checkpoints in memory, one class for each way of storing them. Nothing here uses the audit's own decoders."""

import json
import math
import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TEXT = Path(__file__).with_name("text.txt")


class Inapplicable(Exception):
    """The format has nothing that this damage could change."""


def times(tensor, factor):
    if tensor.dtype == torch.uint8:
        return tensor + round(torch.tensor(factor).log2().item())
    product = tensor.float() * factor
    return (product.clamp(max=448) if tensor.itemsize == 1 else product).to(tensor.dtype)


def in_words(nibbles):
    """Eight to an int32, from its lowest bits up."""
    nibbles = nibbles.to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


class Copy:
    """A subclass decodes a module as its producer or a real loader does, and packs codes that count up from 0."""

    codes = "weight"
    scales = "weight_scale"
    zero_points = "weight_zero_point"
    levels = 16
    axis_of_rows = 0
    """In the scales."""

    def __init__(self, folder, original):
        self.original = original
        self.read(folder)
        names = (name.removesuffix(f".{self.scales}") for name in self.tensors if name.endswith(f".{self.scales}"))
        self.quantized = list(names)
        self.modules = [name for name in self.quantized if ".layers." in name]

    def read(self, folder):
        (self.file,) = folder.glob("*.safetensors")
        self.tensors = load_file(self.file)
        self.config = json.loads((folder / "config.json").read_text())

    def save(self, folder):
        """Gives the path to audit."""
        (folder / "config.json").write_text(json.dumps(self.config))
        with safe_open(self.file, "pt") as file:
            metadata = file.metadata()
        tensors = {name: each.detach().contiguous().clone() for name, each in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata)
        return folder

    def configure(self, **settings):
        self.config |= settings

    def change(self, within, ending, how):
        names = [name for name in self.tensors if within in name and name.endswith(ending)]
        if not names:
            raise Inapplicable
        for name in names:
            self.tensors[name] = how(self.tensors[name].clone())

    def change_codes(self, how, within=""):
        """`how` takes and gives rows of bytes."""
        for name in (f"{module}.{self.codes}" for module in self.modules if within in module):
            codes = self.tensors[name]
            data = how(codes.view(torch.uint8).clone()).contiguous()
            if codes.dtype == torch.float8_e4m3fn:  # NaN would be too easy to find.
                data = torch.where(data & 0x7F == 0x7F, data - 1, data)
            self.tensors[name] = data.view(codes.dtype)

    def requantize(self, how, within="", scales=1.0):
        """`how` takes the decoded weight, and a tenth of each row's RMS. The scales are kept, times a factor."""
        for module in (module for module in self.modules if within in module):
            weight = self.decoded(module)
            self.encode(module, how(weight, 0.1 * weight.square().mean(dim=1, keepdim=True).sqrt()), scales)

    def encode(self, module, weight, factor):
        """What the lowest and the highest codes decode to shows each element's grid."""
        self.rescale(module, factor)
        ends = []
        for code in (0, self.levels - 1):
            self.pack(module, torch.full(weight.shape, code))
            ends.append(self.decoded(module))
        codes = (weight - ends[0]) / (ends[1] - ends[0]) * (self.levels - 1)
        self.pack(module, codes.nan_to_num(0, 0, 0).round().clamp(0, self.levels - 1).long())

    def rescale(self, module, factor):
        self.tensors[f"{module}.{self.scales}"] = times(self.tensors[f"{module}.{self.scales}"], factor)

    def stored(self, module, *roles):
        return [self.tensors[f"{module}.{role}"] for role in roles]

    def decoded(self, module):
        raise NotImplementedError

    def pack(self, module, codes):
        raise NotImplementedError

    def model(self, path):
        """The decoded weights in a model that is not quantized."""
        quantized = [module for module in self.quantized if f"{module}.{self.scales}" in self.tensors]
        state = {name: each for name, each in self.tensors.items() if name.rpartition(".")[0] not in quantized}
        state |= {f"{module}.weight": self.decoded(module) for module in quantized}
        config = transformers.LlamaConfig(**{key: each for key, each in self.config.items() if "quantiz" not in key})
        return transformers.LlamaForCausalLM.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.bfloat16
        )

    def perplexity(self, path):
        """Of this copy, which lies at the path. Infinite if it cannot be loaded, or gives NaN."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tokens = transformers.AutoTokenizer.from_pretrained(self.original)(TEXT.read_text(), return_tensors="pt")
        try:
            with torch.no_grad():
                loss = self.model(path)(tokens.input_ids, labels=tokens.input_ids).loss
        except (RuntimeError, ValueError, KeyError, AttributeError):
            return math.inf
        return loss.exp().nan_to_num(math.inf, math.inf).item()


class CompressedTensors(Copy):
    def read(self, folder):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        super().read(folder)
        group = self.config["quantization_config"]["config_groups"]["group_0"]
        self.scheme = QuantizationScheme.model_validate(group)
        self.compressor = BaseCompressor.get_value_from_registry(group["format"])
        self.codes = "weight_packed" if "pack" in group["format"] else "weight"

    def decompressed(self, module):
        roles = self.compressor.compression_param_names(self.scheme)
        state = {role: self.tensors[f"{module}.{role}"] for role in roles if f"{module}.{role}" in self.tensors}
        return self.compressor.decompress(state, self.scheme)

    def decoded(self, module):
        self.state = self.decompressed(module)
        return self.state["weight"].float()

    def encode(self, module, weight, factor):
        state = self.state | {"weight": weight.to(self.state["weight"].dtype)}
        state["weight_scale"] = state["weight_scale"].detach() * factor
        if "weight_global_scale" in state:
            state["weight_scale"] = state["weight_scale"].clamp(max=448).to(torch.float8_e4m3fn).to(torch.bfloat16)
        self.tensors |= {
            f"{module}.{role}": each for role, each in self.compressor.compress(state, self.scheme).items()
        }

    def model(self, path):
        """transformers ignores running rotations. They are applied by compressed-tensors, with the stored matrices."""
        from compressed_tensors.transform import TransformConfig, apply_transform_config

        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        schemes = (self.config["quantization_config"].get("transform_config") or {}).get("config_groups", {})
        running = {
            name: scheme | {"apply": uses}
            for name, scheme in schemes.items()
            if (uses := [use for use in scheme["apply"] if not use["location"].startswith("weight")])
        }
        if running:
            apply_transform_config(model, TransformConfig(config_groups=running))
            for name, matrix in self.tensors.items():
                if name.endswith(("_input.weight", "_output.weight")):
                    model.get_parameter(name).data.copy_(matrix)
        return model


class Gptq(Copy):
    """Four bits in GPTQ's first format, with no act order. They are decoded by auto-round's layer for a CPU."""

    codes, scales, zero_points, axis_of_rows = "qweight", "scales", "qzeros", 1

    def decoded(self, module):
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        codes, scales, zero_points = self.stored(module, "qweight", "scales", "qzeros")
        columns = 8 * len(codes)
        layer = QuantLinear(4, columns // len(scales), columns, codes.shape[1], bias=False)
        layer.qweight, layer.scales, layer.qzeros = codes, scales.float(), zero_points
        assert (self.tensors.get(f"{module}.g_idx", torch.zeros(1)).diff() >= 0).all()
        return layer(torch.eye(columns, dtype=torch.bfloat16)).T.float().contiguous()

    def pack(self, module, codes):
        self.tensors[f"{module}.qweight"] = in_words(codes).T.contiguous()


class Awq(Copy):
    """Decoded by auto-round's copy of AutoAWQ's function."""

    codes, scales, zero_points, axis_of_rows = "qweight", "scales", "qzeros", 1

    def decoded(self, module):
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        codes, zero_points, scales = self.stored(module, self.codes, self.zero_points, self.scales)
        return dequantize_gemm(codes, zero_points, scales.float(), 4, len(codes) // len(scales)).T.contiguous()

    def pack(self, module, codes):
        interleaved = codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
        self.tensors[f"{module}.{self.codes}"] = in_words(interleaved)


class Quark(Awq):
    """Its unsigned 4-bit integers lie as AWQ's do."""

    codes, scales, zero_points = "weight", "weight_scale", "weight_zero_point"


class Mlx(Copy):
    scales = "scales"

    def decoded(self, module):
        import mlx.core as mx

        codes, scales, offsets = self.stored(module, "weight", "scales", "biases")
        arrays = (mx.array(each.numpy()) for each in (codes, scales.float(), offsets.float()))
        settings = self.config["quantization"]
        return torch.from_dlpack(mx.dequantize(*arrays, settings["group_size"], settings["bits"])).clone()

    def pack(self, module, codes):
        self.tensors[f"{module}.weight"] = in_words(codes).view(torch.uint32)

    def rescale(self, module, factor):
        super().rescale(module, factor)
        self.tensors[f"{module}.biases"] = times(self.tensors[f"{module}.biases"], factor)


class Torchao(Copy):
    """Four bits, one code to a byte."""

    codes, scales, zero_points = "_weight_qdata", "_weight_scale", "_weight_zero_point"

    def decoded(self, module):
        from torchao.quantization.quant_primitives import dequantize_affine

        codes, scales, zero_points = self.stored(module, self.codes, self.scales, self.zero_points)
        return dequantize_affine(codes, (1, codes.shape[1] // scales.shape[1]), scales.float(), zero_points, torch.int8)

    def pack(self, module, codes):
        self.tensors[f"{module}.{self.codes}"] = (codes - 8).to(torch.int8)


class Bitsandbytes(Copy):
    """LLM.int8()."""

    scales, levels = "SCB", 255

    def decoded(self, module):
        from bitsandbytes.functional import int8_vectorwise_dequant

        return int8_vectorwise_dequant(*self.stored(module, "weight", "SCB"))

    def pack(self, module, codes):
        self.tensors[f"{module}.weight"] = (codes - 127).to(torch.int8)


class Gguf(Copy):
    """Its tensors get transformers' names, and the codes and the fp16 scales of its blocks are held apart."""

    PROGRAMS = Path(sys.prefix, "llama", "bin")
    NAMES = (
        *(("blk.", "model.layers."), ("token_embd", "model.embed_tokens"), ("output_norm", "model.norm")),
        *(("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm"), ("attn_output", "attn_o")),
        *((f"attn_{part}.", f"self_attn.{part}_proj.") for part in "qkvo"),
        *((f"ffn_{part}", f"mlp.{part}_proj") for part in ("gate", "up", "down")),
    )
    KEYS = (
        ("rope_theta", "llama.rope.freq_base"),
        ("rms_norm_eps", "llama.attention.layer_norm_rms_epsilon"),
        ("num_hidden_layers", "llama.block_count"),
        ("hidden_size", "llama.embedding_length"),
    )

    def read(self, folder):
        self.metadata, stored = _gguf_at(folder / "model.gguf")
        self.config = {word: self.metadata[key][0] for word, key in self.KEYS}
        self.tensors, self.types, self.names = {}, {}, {}
        for own, (kind, data) in stored.items():
            name = own
            for old, new in self.NAMES:
                name = name.replace(old, new)
            self.names[name], self.types[name], self.tensors[name] = own, kind, data
            if "_proj" in name:
                blocks = data.view(len(data), -1, _BLOCKS[kind.name][0])
                _, scales, codes = _BLOCKS[kind.name]
                self.tensors[name] = blocks[..., codes].flatten(1).contiguous()
                self.tensors[f"{name}_scale"] = blocks[..., scales].contiguous().view(torch.float16)
                self.tensors[f"{name}_blocks"] = blocks
                self.tensors[f"{name}_type"] = torch.tensor(int(kind))

    def blocks(self, name):
        """Their type, and their bytes. A weight that has moved has taken its type along."""
        if f"{name}_blocks" not in self.tensors:
            return self.types[name], self.tensors[name].contiguous().numpy()
        kind = type(self.types[name])(int(self.tensors[f"{name}_type"]))
        _, scales, codes = _BLOCKS[kind.name]
        blocks = self.tensors[f"{name}_blocks"].clone()
        blocks[..., scales] = self.tensors[f"{name}_scale"].view(torch.uint8)
        blocks[..., codes] = self.tensors[name].view(*blocks.shape[:2], -1)
        return kind, blocks.flatten(1).numpy()

    def save(self, folder):
        from gguf import GGUFWriter

        writer = GGUFWriter(folder / "model.gguf", "llama")
        changed = {key: self.config[word] for word, key in self.KEYS}
        for key, (value, types) in self.metadata.items():
            writer.add_key_value(key, changed.get(key, value), *types)
        for name in (name for name in self.names if name in self.tensors):
            kind, data = self.blocks(name)
            writer.add_tensor(self.names[name], data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return folder / "model.gguf"

    def configure(self, **settings):
        if not settings.keys() & self.config.keys():
            raise Inapplicable
        super().configure(**settings)

    def decoded(self, module):
        from gguf import dequantize

        kind, data = self.blocks(f"{module}.weight")
        return torch.from_numpy(dequantize(data, kind))

    def pack(self, module, codes):
        if self.types[f"{module}.weight"].name != "Q4_0":
            raise Inapplicable
        halves = codes.to(torch.uint8).view(len(codes), -1, 2, 16)
        self.tensors[f"{module}.weight"] = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)

    def perplexity(self, path):
        """llama.cpp scores the second half of each of two chunks."""
        command = [self.PROGRAMS / "llama-perplexity", "-m", path, "-f", TEXT, "-c", "160", "-t", "1", "--no-warmup"]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        found = re.search(r"\[2\]([\d.]+),", finished.stdout + finished.stderr)
        return float(found[1]) if found else math.inf


_BLOCKS = {
    "Q4_0": (18, slice(0, 2), slice(2, 18)),
    "Q5_0": (22, slice(0, 2), slice(2, 22)),
    "Q8_0": (34, slice(0, 2), slice(2, 34)),
    "Q4_K": (144, slice(0, 4), slice(16, 144)),
    "Q6_K": (210, slice(208, 210), slice(0, 192)),
}
"""A block's size, and the bytes of its fp16 scales and of its codes."""


@lru_cache(maxsize=1)
def _gguf_at(file):
    """Reading the vocabulary takes seconds."""
    from gguf import GGUFReader

    reader = GGUFReader(file)
    fields = (each for key, each in reader.fields.items() if not key.startswith(("GGUF.", "general.architecture")))
    metadata = {field.name: (field.contents(), field.types) for field in fields}
    return metadata, {each.name: (each.tensor_type, torch.from_numpy(each.data.copy())) for each in reader.tensors}
