"""Real models are not accused without their originals, whoever has quantized them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from producers import OUTSIDE, findings
from support import backend

MODELS = (
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"),
    *("google/vit-base-patch16-224", "openai/whisper-base", "google-bert/bert-base-uncased"),
)
# Whatever is not the matrix of a linear layer within a block.
OTHERS = r"^(?!.*\.\d+\.).*|.*([Nn]orm|ln_\d|relative_attention_bias|conv).*"
WITHOUT_A_MODEL = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq

source, ignore, *presets = sys.argv[1:]
for preset in presets:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64
    model_free_ptq(source, preset, scheme, ignore=[f"re:{ignore}", "lm_head"], device="cpu")
"""

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=MODELS)
def source(request):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(request.param, allow_patterns=["config.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def accusations(folder):
    code, found = findings(Path(folder))
    return found if code else set()


def test_llm_compressor(source):
    presets = ("W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")
    command = [sys.executable, "-c", WITHOUT_A_MODEL, source, OTHERS, *presets]
    finished = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OUTSIDE)}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]
    assert {preset: found for preset in presets if (found := accusations(preset))} == {}


@pytest.mark.parametrize(
    "settings",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["nf4", "int8"],
)
def test_bitsandbytes(source, settings):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    config = transformers.BitsAndBytesConfig(**settings)
    kind.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained("checkpoint")
    assert accusations("checkpoint") == set()


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 32), (8, 64)])
def test_mlx_with_the_embedding(source, bits, group):
    backend("mlx")
    import mlx.core as mx

    config = json.loads((source / "config.json").read_text())
    tensors = mx.load(str(source / "model.safetensors"), format="safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith(".weight") and weight.ndim == 2 and not weight.shape[1] % group:
            weight = weight.T if re.search(r"\.c_(attn|proj|fc)\.", name) else weight
            names = (name.removesuffix("weight") + role for role in ("weight", "scales", "biases"))
            tensors |= dict(zip(names, mx.quantize(weight, group, bits), strict=True))
    Path("config.json").write_text(json.dumps(config | {"quantization": {"bits": bits, "group_size": group}}))
    mx.save_safetensors("model.safetensors", tensors)
    assert accusations(".") == set()
