"""GGUF files of the `gguf` package's making: sound ones, planted faults, and damaged headers."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llama_cpp_files import SmallLlama, change_bytes
from producers import causes, findings, json_of, tensors_of
from safetensors.torch import load_file
from support import assert_usage_error, samebits

from samebits.harness.audit.gguf import header

UP = "blk.1.ffn_up"


@pytest.fixture
def model(shelf):
    return SmallLlama(shelf["llama"])


@pytest.mark.parametrize("type", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_a_sound_file_passes_alone_and_against_either_original(shelf, model, type):
    path = model.write(type=type)
    before = path.read_bytes()
    for original in (None, shelf["llama"], model.write("original.gguf", "F16")):
        assert findings(path, original) == (0, set())
    assert path.read_bytes() == before


def test_any_part_of_a_split_model_or_its_folder_stands_for_all(shelf, model):
    Path("split").mkdir()
    model.write("split/model.gguf", split_max_tensors=8)
    for path in ("split", "split/model-00001-of-00003.gguf", "split/model-00003-of-00003.gguf"):
        finished = samebits("audit", path, "--original", shelf["llama"])
        assert finished.code == 0 and "Read 21 modules" in finished.out
    Path("split/model-00001-of-00003.gguf").rename("first.gguf")
    assert_usage_error(samebits("audit", "split"), "model-00001-of-00003.gguf: part 1 of 3 is missing")
    assert_usage_error(samebits("audit", "first.gguf"), "it is part 1 of 3, and its name is that of a whole model")


def test_tiny_values_whose_scales_round_to_zero_are_sound(model):
    model.tensors["token_embd.weight"][100:120] *= np.logspace(-2, -21, 20, dtype=np.float32)[:, None]
    assert findings(model.write(type="Q8_0"), model.write("original.gguf", "F32")) == (0, set())


def blocks_of(rows):
    return rows.reshape(-1, 18)


def swap_nibbles(rows):
    codes = blocks_of(rows)[:, 2:]
    codes[:] = codes >> 4 | codes << 4


def assign(place, value):
    return lambda rows: blocks_of(rows).__setitem__(place, value)


def a_hole(rows):
    rows.reshape(-1)[10_050:20_050] = 0


# How the bytes change, the cause with the original, and whether the file alone shows it.
IN_THE_BYTES = {
    "a NaN scale": (assign((700, slice(2)), (1, 0x7E)), "non-finite-scale", True),
    "an infinite scale": (assign((0, slice(2)), (0, 0xFC)), "non-finite-scale", True),
    "no scales": (assign((slice(None), slice(2)), 0), "vanished-scale", True),
    "a hole": (a_hole, "zeroed-codes", True),
    "swapped nibbles": (swap_nibbles, "nibble-order", False),
    "one block's codes": (assign((700, slice(2, 6)), (0x0F, 0xF0, 0x3C, 0xC3)), "damaged-blocks", False),
    "one block's scale": (assign((700, slice(2)), (0, 0x2C)), "damaged-blocks", False),
}


@pytest.mark.parametrize("fault", IN_THE_BYTES)
def test_a_fault_in_the_bytes_is_named(shelf, model, fault):
    change, cause, shows_alone = IN_THE_BYTES[fault]
    path = model.write()
    change_bytes(path, f"{UP}.weight", change)
    for original in (shelf["llama"], *([None] if shows_alone else [])):
        code, found = findings(path, original)
        assert code == 1 and (UP, cause) in found and {name for name, _ in found} == {UP}


def test_a_nan_scale_in_one_expert_is_placed(model):
    model.architecture = "unheard-of"
    model.tensors["blk.0.ffn_up_exps.weight"] = np.stack([model.tensors[f"{UP}.weight"]] * 4)
    path = model.write()
    change_bytes(path, "blk.0.ffn_up_exps.weight", lambda stack: stack[2, 5].__setitem__(slice(18, 20), (1, 0x7E)))
    finished = samebits("audit", path)
    assert "blk.0.ffn_up_exps is wrong: expert 2's scales hold NaN or Inf, first at row 5, column 32" in " ".join(
        finished.out.split()
    )


def without(part):
    return lambda model, _: [model.tensors.pop(name) for name in list(model.tensors) if part in name]


def setting(key, value):
    return lambda model, _: model.metadata.update({key: value})


def unpermuted(model, original):
    weight = load_file(original / "model.safetensors")["model.layers.0.self_attn.k_proj.weight"]
    model.tensors["blk.0.attn_k.weight"] = weight.float().numpy()


def plus_one(model, _):
    model.tensors["blk.1.ffn_norm.weight"] += 1


def swapped(model, _):
    model.tensors[f"{UP}.weight"] = model.tensors["blk.0.ffn_up.weight"]


IN_THE_CONVERSION = {
    "rows not permuted": (unpermuted, ("blk.0.attn_k", "permuted-rows"), False),
    "a norm plus one": (plus_one, ("blk.1.ffn_norm", "norm-offset"), False),
    "another layer's weight": (swapped, (UP, "swapped-modules"), False),
    "no head": (lambda model, _: model.tensors.pop("output.weight"), ("output", "missing-tensor"), False),
    "no final norm": (without("output_norm"), ("output_norm", "missing-tensor"), True),
    "no layer": (without("blk.1."), ("blk.1", "missing-tensor"), True),
    "no projection": (without("blk.1.attn_v"), ("blk.1.attn_v", "missing-tensor"), True),
    "another RoPE": (setting("rope.freq_base", 5e5), ("metadata: llama.rope.freq_base", "changed-setting"), False),
    "a scaled RoPE": (
        setting("rope.scaling.type", "linear"),
        ("metadata: llama.rope.scaling.type", "changed-setting"),
        False,
    ),
    "a factor for RoPE": (
        setting("rope.scale_linear", 8.0),
        ("metadata: llama.rope.scaling.factor", "changed-setting"),
        False,
    ),
    "attention scaled": (
        setting("rope.scaling.attn_factor", 4.0),
        ("metadata: llama.rope.scaling.attn_factor", "changed-setting"),
        False,
    ),
    "not causal": (setting("attention.causal", False), ("metadata: llama.attention.causal", "changed-setting"), False),
    "norms in fp16": (lambda model, _: setattr(model, "vectors", "F16"), ("output_norm", "wrong-dtype"), True),
    "a name not converted": (
        lambda model, _: model.tensors.update({"model.norm.weight": model.tensors.pop("output_norm.weight")}),
        ("model.norm", "missing-tensor"),
        True,
    ),
    "a signed count": (
        lambda model, _: model.signed.append("block_count"),
        ("metadata: llama.block_count", "unusable-config"),
        True,
    ),
    "no merges": (
        lambda model, _: setattr(model, "tokenizer", "gpt2"),
        ("metadata: tokenizer.ggml.merges", "unusable-config"),
        True,
    ),
    "a norm as a column": (
        lambda model, _: model.tensors.update({"output_norm.weight": model.tensors["output_norm.weight"][:, None]}),
        ("output_norm", "wrong-shape"),
        True,
    ),
    **{
        f"{key} of {value}": (setting(key, value), (f"metadata: llama.{key}", "unusable-config"), True)
        for key, value in (
            ("rope.scaling.original_context_length", 8192.0),
            ("rope.scaling.type", "default"),
            ("rope.dimension_count", 32),
            ("attention.causal", 1),
            ("attention.head_count_kv", [2, 2, 2]),
            ("attention.value_length", 32),
            ("attention.key_length", 0),
            ("expert_used_count", 2),
        )
    },
    "fewer layers": (setting("block_count", 1), ("metadata: llama.block_count", "wrong-shape"), True),
    "other heads": (
        setting("attention.head_count_kv", 4),
        ("metadata: llama.attention.head_count_kv", "wrong-shape"),
        True,
    ),
    "more tokens": (
        lambda model, _: setattr(model, "tokens", 513),
        ("metadata: tokenizer.ggml.tokens", "wrong-shape"),
        True,
    ),
}


@pytest.mark.parametrize("fault", IN_THE_CONVERSION)
def test_a_fault_of_the_converter_is_named_in_the_files_own_words(shelf, model, fault):
    change, finding, shows_alone = IN_THE_CONVERSION[fault]
    sound = model.write("original.gguf", "BF16")
    change(model, shelf["llama"])
    path = model.write()
    for original in (shelf["llama"], sound, *([None] if shows_alone else [])):
        code, found = findings(path, original)
        assert code == 1 and finding in found
    assert "model.layers" not in samebits("audit", path, "--original", shelf["llama"]).out


def test_a_size_may_be_given_for_each_layer(shelf, model):
    model.metadata["attention.head_count_kv"] = [2, 2]
    assert findings(model.write(), shelf["llama"]) == (0, set())


def test_an_architecture_under_its_name_in_transformers_is_wrong(shelf, model):
    model.architecture = "mistral"
    assert findings(model.write()) == (1, {("metadata: general.architecture", "unusable-config")})


@pytest.mark.parametrize("type", ["MXFP4", "Q4_0", "Q8_0"])
@pytest.mark.parametrize("rows", [slice(3, 6), slice(100, 300)])
def test_dead_rows_may_have_vanished_in_an_fp16_copy(shelf, type, rows):
    original = shelf.copy_of("llama", "original")
    with tensors_of(original) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][rows] *= 1e-28
    model = SmallLlama(original)
    assert findings(model.write(type=type), original) == (0, set())
    model.tensors = {name: tensor.astype("f2").astype("f4") for name, tensor in model.tensors.items()}
    assert findings(model.write(type=type), original) == (0, set())


def test_a_weight_may_be_zero_where_the_originals_is(shelf):
    original = shelf.copy_of("llama", "original")
    with tensors_of(original) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"].zero_()
    path = SmallLlama(original).write()
    assert findings(path, original) == (0, set())
    assert ("blk.1.ffn_down", "vanished-scale") in findings(path, shelf["llama"])[1]


def test_granite_may_not_have_its_rope_switched_off(shelf, model):
    original = shelf.copy_of("llama", "original")
    with json_of(original / "config.json") as config:
        config |= {"model_type": "granite", "logits_scaling": 8.0}
    model.architecture = "granite"
    model.metadata["logit_scale"] = 8.0
    assert findings(model.write(), original) == (0, set())
    model.metadata["rope.scaling.finetuned"] = False
    assert findings(model.write(), original) == (1, {("metadata: granite.rope.scaling.finetuned", "changed-setting")})


def test_llama_3s_scaling_of_rope_needs_its_tensor(shelf, model):
    original = shelf.copy_of("llama", "original")
    with json_of(original / "config.json") as config:
        config["rope_parameters"] |= {"rope_type": "llama3", "factor": 8.0}
    assert findings(model.write(), original) == (1, {("rope_freqs", "missing-tensor")})
    model.tensors["rope_freqs.weight"] = np.ones(32, np.float32)
    assert causes(model.write(), original) == (1, {"unexplained-distance"})


def test_an_unknown_conversion_is_audited_alone_and_the_report_says_so(shelf, model):
    model.architecture = "unheard-of"
    finished = samebits("audit", model.write(), "--original", shelf["llama"])
    assert finished.code == 0 and "(GGUF), against" not in finished.out
    assert "The weights were not compared with anything, since it is not known how" in finished.out.splitlines()[-1]
    assert samebits("audit", "model.gguf", "--original", shelf["llama"], "--strict").code == 1
    unknown = ("metadata: general.architecture", "unusable-config")
    assert findings(Path("model.gguf"), model.write("original.gguf", "F16")) == (0, {unknown})
    model.metadata["embedding_length"] = 512
    assert_usage_error(samebits("audit", model.write(), "--original", shelf["llama"]), "it is 256 wide")


def test_an_original_of_another_kind_is_refused(shelf, model):
    path, plain = model.write(), model.write("plain.gguf", "F16")
    assert_usage_error(samebits("audit", path, "--original", shelf["gpt2"]), "it is gpt2, and the checkpoint is llama")
    assert_usage_error(samebits("audit", path, "--original", path), "is quantized; --original takes")
    assert_usage_error(samebits("audit", plain), "the model is not quantized")
    folder = shelf["llama compressed_tensors W4A16"]
    assert_usage_error(samebits("audit", folder, "--original", plain), "can be the original only of another")


def at(marker, skip, layout, value):
    """Writes a number so many bytes after a text."""

    def change(data):
        struct.pack_into(layout, data, data.index(marker) + len(marker) + skip, value)
        return data

    return change


DAMAGED = {
    "truncated in its header": lambda data: data[:300],
    "truncated in output_norm.weight": lambda data: data[:-100],
    "the file is empty": lambda data: b"",
    "it is no GGUF file": lambda data: b"<!DOCTYPE html>" * 9,
    "a Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "does not read GGUF's version 4": at(b"GGUF", 0, "<I", 4),
    "does not read GGUF's big-endian files": at(b"GGUF", 0, ">I", 3),
    f"it counts {2**60:,} tensors, and the limit is {header.MOST_TENSORS:,}": at(b"GGUF", 4, "<Q", 2**60),
    f"it counts {2**40:,} keys, and the limit is {header.MOST_KEYS:,}": at(b"GGUF", 12, "<Q", 2**40),
    f"items in a list, and the limit is {header.MOST_ITEMS:,}": at(b"ggml.tokens", 8, "<Q", 2**50),
    "more bytes than the limit": at(b"general.architecture", 4, "<Q", 2**40),
    "bytes in a name": at(b"GGUF", 20, "<Q", 2**33),
    "a value has the unknown type 77": at(b"block_count", 0, "<I", 77),
    "9 axes in blk.1.ffn_up.weight": at(b"blk.1.ffn_up.weight", 0, "<I", 9),
    "blk.1.ffn_up.weight has the unknown type 99": at(b"blk.1.ffn_up.weight", 20, "<I", 99),
    "has rows of 250, which Q4_0 cannot cut": at(b"blk.1.ffn_up.weight", 4, "<Q", 250),
    "blk.1.ffn_up.weight has 55,296 bytes before the next tensor": at(b"blk.1.ffn_up.weight", 20, "<I", 8),
    "has the type Q1_0, which the gguf package does not decode": lambda data: at(b"blk.1.ffn_up.weight", 4, "<Q", 1024)(
        at(b"blk.1.ffn_up.weight", 20, "<I", 41)(data)
    ),
    "two tensors named blk.0.ffn_up.weight": lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"),
    "has no general.architecture": lambda data: data.replace(b"general.architecture", b"general.architectura"),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_gets_one_line(model, cause):
    path = model.write()
    path.write_bytes(DAMAGED[cause](bytearray(path.read_bytes())))
    assert_usage_error(samebits("audit", path), cause)


def test_no_byte_of_a_header_leads_to_a_crash(shelf, model):
    model.tokens = 4
    model.tensors = {name: tensor[:4] if "embd" in name else tensor for name, tensor in model.tensors.items()}
    data = model.write().read_bytes()
    generator = np.random.default_rng(0)
    codes = set()
    for place in generator.integers(0, data.index(b"blk.0.ffn_up"), 60):
        Path("model.gguf").write_bytes(data[:place] + generator.bytes(1) + data[place + 1 :])
        finished = samebits("audit", "model.gguf")
        assert finished.code < 2 or finished.err.count("\n") == 1, finished.err
        codes.add(finished.code)
    assert codes == {0, 1, 2}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is on Linux's address space")
def test_the_largest_header_within_the_limits_is_read_under_a_cap_on_memory():
    def entry(number):
        return struct.pack("<Q4sIIQ", 4, b"%04d" % number, 9, 6, 1024) + bytes(4096)

    tokens = struct.pack("<Q1sIIQ", 1, b"t", 9, 8, header.MOST_ITEMS) + bytes(8 * header.MOST_ITEMS)
    keys = b"".join(map(entry, range(header.MOST_KEYS - 1))) + tokens
    Path("model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, header.MOST_KEYS) + keys)
    script = """
import os, resource
from pathlib import Path
from samebits.harness.audit.gguf.header import header_of
used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
print(len(header_of(Path("model.gguf")).metadata))
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(finished.stdout or "0") == header.MOST_KEYS, finished.stderr


def test_a_file_without_a_suffix_is_read_and_its_tokens_are_held_against_a_gguf_original(model):
    original, path = model.write("original.gguf", "F16"), model.write("sha256-0123")
    assert findings(path, original) == (0, set())
    first, second = (struct.pack("<Q", 3) + token for token in (b"100", b"101"))
    path.write_bytes(path.read_bytes().replace(first + second, second + first))
    assert findings(path, original) == (1, {("metadata: tokenizer.ggml.tokens", "changed-tokenizer")})
