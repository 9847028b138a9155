"""Hub names, folders of several GGUF files, and pipelines."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from llama_cpp_files import SmallLlama
from producers import findings, tensors_of
from support import assert_usage_error, results_of, samebits

from samebits.harness.audit.locating import located

W4A16 = "llama compressed_tensors W4A16"
COMMIT = "a" * 40


@pytest.fixture
def cache(monkeypatch):
    """Makes snapshots in an empty cache. A request to the hub fails the test."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it went to the network"))

    def snapshot(name, source=None, revision="main"):
        root = Path("cache") / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / revision).write_text(COMMIT)
        folder = root / "snapshots" / COMMIT
        shutil.copytree(source, folder) if source else folder.mkdir(parents=True)
        return folder

    return snapshot


def test_hub_names_are_found_in_the_cache(shelf, cache):
    cache("someone/model-W4A16", shelf[W4A16])
    cache("someone/model", shelf["llama"], "v1.0")
    finished = samebits("audit", "someone/model-W4A16", "--original", "someone/model@v1.0")
    assert finished.code == 0 and 'against the original "someone/model@v1.0"' in " ".join(finished.out.split())


def test_a_hub_name_that_is_not_cached_gets_one_line(shelf, cache):
    assert_usage_error(samebits("audit", "someone/model"), "someone/model: no such folder or file", "--download")
    (cache("someone/other") / "config.json").write_text("{}")
    assert_usage_error(samebits("audit", shelf[W4A16], "--original", "someone/other"), "has none of its weights")
    assert_usage_error(samebits("audit", "../someone/model"), "no such folder")
    assert_usage_error(samebits("audit", "model.gguf"), "model.gguf: no such file")
    assert_usage_error(samebits("audit", "https://example.org/someone/model"), "audit takes no URL")
    assert "--download" not in samebits("audit", "cache/model.gguf").err


def test_one_of_a_repositorys_gguf_models_is_chosen_by_its_type_or_its_file(shelf, cache):
    folder, model = cache("someone/model-GGUF"), SmallLlama(shelf["llama"])
    (folder / "Q8_0").mkdir()
    model.write(folder / "mmproj-model-Q4_0.gguf")
    model.write(folder / "model-Q4_0.gguf")
    assert located(Path("someone/model-GGUF")).name == "model-Q4_0.gguf"
    model.write(folder / "Q8_0/model-Q8_0.gguf", "Q8_0", split_max_tensors=12)
    assert_usage_error(samebits("audit", "someone/model-GGUF"), "several GGUF models", "model-Q4_0.gguf")
    assert_usage_error(samebits("audit", "someone/model-GGUF:Q5_0"), "has none of its weights")
    for ending, label in ((":q4_0", "Q4_0"), (":Q8_0", "Q8_0"), ("/model-Q4_0.gguf", "Q4_0")):
        finished, document = results_of("audit", f"someone/model-GGUF{ending}", "--original", shelf["llama"])
        assert finished.code == 0 and {result["recipe"] for result in document["results"]} == {label, "unquantized"}


CARDS = {
    "base_model: someone/model": "--original someone/model",
    "base_model:\n- someone/model\nbase_model_relation: quantized": "--original someone/model",
    "base_model: [someone/model, someone/other]": "--original FOLDER",
    "base_model: someone/model\nbase_model_relation: finetune": "--original FOLDER",
    "base_model: someone/model; echo": "--original FOLDER",
    "base_model: [": "--original FOLDER",
}


@pytest.mark.parametrize("card", CARDS)
def test_the_cards_base_model_is_suggested(shelf, card):
    folder = shelf.copy_of(W4A16)
    (folder / "README.md").write_text(f"---\n{card}\n---\n# A model\n")
    assert samebits("audit", folder).out.rstrip().endswith(CARDS[card])


@pytest.mark.slow
def test_download_fetches_only_what_the_audit_reads(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    name = Path("sentence-transformers/all-MiniLM-L6-v2")
    folder = located(name, download=True)
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert {file for file in files if not file.endswith(".json")} == {"model.safetensors", "README.md", "vocab.txt"}
    assert located(name) == folder


def pipeline(root, transformer, encoder):
    shutil.copytree(transformer, root / "transformer")
    shutil.copytree(encoder, root / "text_encoder")
    (root / "scheduler").mkdir()
    (root / "tokenizer").mkdir()
    parts = {name: ["library", "Class"] for name in ("transformer", "text_encoder", "scheduler", "tokenizer")}
    (root / "model_index.json").write_text(json.dumps({"_class_name": "P", "safety_checker": [None, None], **parts}))
    return root


def test_a_pipeline_is_audited_by_its_parts(shelf):
    ours = pipeline(Path("ours"), shelf[W4A16], shelf["gpt2"])
    theirs = pipeline(Path("theirs"), shelf["llama"], shelf["gpt2"])
    shutil.copy(theirs / "text_encoder/model.safetensors", theirs / "text_encoder/model.fp16.safetensors")
    assert findings(ours) == findings(ours, theirs) == (0, set())
    with tensors_of(ours / "text_encoder") as tensors:
        tensors["transformer.h.1.mlp.c_fc.weight"] *= 2
    with tensors_of(ours / "transformer") as tensors:
        tensors["model.norm.weight"][0] = torch.nan
    in_the_norm = ("transformer/model.norm", "non-finite-weight")
    assert findings(ours) == (1, {in_the_norm})
    assert findings(ours, theirs) == (
        1,
        {in_the_norm, ("text_encoder/transformer.h.1.mlp.c_fc", "unexplained-distance")},
    )
    assert samebits("audit", ours, "--tensors", "transformer/*up_proj").code == 0

    assert_usage_error(samebits("audit", theirs), "none of the pipeline's parts is quantized")
    assert_usage_error(samebits("audit", ours, "--original", shelf["llama"]), "the original is another pipeline")
    for part in ("scheduler", "text_encoder"):
        shutil.rmtree(ours / part)
        assert_usage_error(samebits("audit", ours), f"{part}: no such folder, and model_index.json lists this part")
