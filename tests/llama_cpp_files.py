"""GGUF files: by llama.cpp's converter and programs, and small ones by the `gguf` package.

As a script it runs the converter, which brings a `gguf` of its own, on each line of arguments that it reads.
"""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

LLAMA = Path(sys.prefix) / "llama"
"""Where `make test-slow` installs llama.cpp."""


def need_llama_cpp():
    import pytest

    if not LLAMA.exists():
        assert not shutil.which("micromamba"), "run make test-slow"
        pytest.skip("llama.cpp is installed only where micromamba is")


def program(name, *arguments):
    finished = subprocess.run([LLAMA / "bin" / f"llama-{name}", *map(str, arguments)], capture_output=True)
    assert finished.returncode == 0, finished.stderr[-2000:]


def convert(*jobs):
    """Each job is a folder, a file and options."""
    lines = "".join(shlex.join(map(str, (folder, "--outfile", *more))) + "\n" for folder, *more in jobs)
    finished = subprocess.run([sys.executable, __file__], input=lines, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]


class SmallLlama:
    """A Llama's tensors and metadata as the converter gives them, which a test may change before it writes them."""

    def __init__(self, folder):
        import gguf
        from safetensors.torch import load_file

        config = json.loads((folder / "config.json").read_text())
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        self.architecture = "llama"
        self.tensors = {}
        for name, tensor in load_file(folder / "model.safetensors").items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                halves = tensor.view(-1, 2, config["head_dim"] // 2, tensor.shape[1])
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            self.tensors[names.get_name(name, (".weight",))] = tensor.float().numpy()
        self.signed = []
        self.vectors = "F32"
        self.tokenizer = "llama"
        self.tokens = config["vocab_size"]
        self.of_the_tokenizer = {}
        self.template = None
        self.metadata = {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        }

    def write(self, path="model.gguf", type="Q4_0", **options):
        import gguf

        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_a_size = kind is gguf.GGUFValueType.INT32 and key not in self.signed
            writer.add_key_value(f"{self.architecture}.{key}", value, gguf.GGUFValueType.UINT32 if is_a_size else kind)
        writer.add_tokenizer_model(self.tokenizer)
        for key, value in ({"tokens": [str(token) for token in range(self.tokens)]} | self.of_the_tokenizer).items():
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
        if self.template:
            writer.add_chat_template(self.template)
        for name, tensor in self.tensors.items():
            kind = gguf.GGMLQuantizationType[type if tensor.squeeze().ndim > 1 else self.vectors]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def change_bytes(path, name, change):
    """`change` gets a tensor's rows of bytes, and changes them in place."""
    import gguf

    reader = gguf.GGUFReader(path, "r+")
    change(next(tensor.data for tensor in reader.tensors if tensor.name == name))
    reader.data.flush()


def _without_a_tokenizer(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def _run_the_converter():
    """Small models have no tokenizer. Nothing else of the converter is changed."""
    sys.path[0] = str(LLAMA / "converter")
    import convert_hf_to_gguf as converter

    class_of = converter.get_model_class
    for line in sys.stdin:
        sys.argv[1:] = shlex.split(line)

        def own_class(*arguments, **options):
            found = class_of(*arguments, **options)
            if not (Path(sys.argv[1]) / "tokenizer_config.json").exists():
                found.set_vocab = _without_a_tokenizer
            return found

        converter.get_model_class = own_class
        converter.main()


if __name__ == "__main__":
    _run_the_converter()
