import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import assert_usage_error, backend, results_of, samebits

COMPARE = ("compare", "reference", "inhouse_triton", "--recipe", "mxfp4:rule=floor", "--in-process", "--input")
TENSORS = {
    "scalar": torch.tensor(2.5),
    "bias": torch.ones(40),
    "conv": torch.ones(2, 3, 4, 32).half(),
    "ids": torch.arange(4),
}


def verdicts(*arguments):
    return {result["case"]: result["verdict"] for result in results_of(*COMPARE, *arguments)[1]["results"]}


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt"])
def test_any_rank_is_taken_and_the_rest_is_skipped_by_name(file):
    save_file(TENSORS, file) if file.endswith("safetensors") else torch.save(TENSORS | {"step": 7}, file)
    assert verdicts(file) == {f"{file}:{name}": "skipped" if name == "ids" else "identical" for name in TENSORS}
    assert f"Skipped {file}:ids: reference takes bf16, fp16 or fp32, not int64" in samebits(*COMPARE, file).out


def test_a_tensor_that_a_library_cannot_take_is_named_with_the_reason():
    backend("torchao")
    save_file({"odd": torch.ones(4, 40), "even": torch.ones(4, 32)}, "w.safetensors")
    finished = samebits(
        "compare",
        "reference",
        "torchao",
        "--recipe",
        "nvfp4",
        "--input",
        "w.safetensors",
        "--require",
        "valid",
        "--in-process",
    )
    assert (
        finished.code == 0
        and "Skipped w.safetensors:odd: torchao needs columns in multiples of 16, not 40" in finished.out
    )


def test_npy_in_either_order_and_nested_checkpoints():
    np.save("a.npy", np.asfortranarray(np.arange(128, dtype=">f4").reshape(2, 64)))
    torch.save({"model": {"layers": [torch.nn.Parameter(torch.ones(2, 32))]}}, "b.pt")
    assert verdicts("a.npy", "--input", "b.pt") == {"a.npy": "identical", "b.pt:model.layers.0": "identical"}


def test_a_models_folder_with_a_name_filter():
    Path("model").mkdir()
    shards = {"h.0.weight": "1.safetensors", "h.0.bias": "2.safetensors", "h.1.weight": "3.safetensors"}
    for name, shard in shards.items():
        save_file({name: torch.ones(2, 32)}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert list(verdicts("model", "--tensors", "h.*.weight")) == [
        "1.safetensors:h.0.weight",
        "3.safetensors:h.1.weight",
    ]
    assert_usage_error(samebits(*COMPARE, "model", "--tensors", "mlp"), "no tensor's name matches")
    Path("model/2.safetensors").unlink()
    assert_usage_error(samebits(*COMPARE, "model"), "2.safetensors: no such file")


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt", "w.npy"])
@pytest.mark.parametrize(
    ("kept", "word"), [(None, "no such file"), (0, "empty"), (20, "truncated"), (-100, "truncated")]
)
def test_a_missing_empty_or_truncated_file_gets_one_line(file, kept, word):
    tensor = torch.ones(64, 64)
    save_file({"w": tensor}, "w.safetensors"), torch.save(tensor, "w.pt"), np.save("w.npy", tensor.numpy())
    Path(file).unlink() if kept is None else Path(file).write_bytes(Path(file).read_bytes()[:kept])
    assert_usage_error(samebits(*COMPARE, file), file, word)


def test_headers_that_claim_an_absurd_size_are_refused():
    Path("a.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert_usage_error(samebits(*COMPARE, "a.safetensors"), "header claims")
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    Path("b.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert_usage_error(samebits(*COMPARE, "b.safetensors"), "damaged")
    with Path("c.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**45,)})
    assert_usage_error(samebits(*COMPARE, "c.npy"), "damaged")


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_pickle_is_not_run():
    torch.save({"w": Trap()}, "w.pt")
    assert_usage_error(samebits(*COMPARE, "w.pt"), "weights_only")
    assert not Path("ran").exists()
