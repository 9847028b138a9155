"""Checkpoints of the real producers pass an audit, and the command keeps its promises."""

import gzip
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from producers import json_of, load, tensors_of
from safetensors.torch import load_file, save_file
from support import DATA, assert_usage_error, causes_in, results_of, samebits

from samebits.harness.audit import run as audits

NVFP4 = "llama modelopt NVFP4_DEFAULT"
UP = "model.layers.1.mlp.up_proj"

# Each with how many modules are quantized, and the furthest step that one of them is at.
SOUND = {
    "llama compressed_tensors NVFP4": (14, "identical"),
    "llama compressed_tensors MXFP4A16": (14, "identical"),
    "llama compressed_tensors MXFP8A16": (14, "identical"),
    "llama compressed_tensors FP8": (14, "identical"),
    "llama compressed_tensors FP8_BLOCK": (14, "identical"),
    "llama compressed_tensors FP8_DYNAMIC NVFP4": (14, "identical"),
    "llama compressed_tensors W4A16": (14, "identical"),
    "llama compressed_tensors W4A16_ASYM": (14, "identical"),
    "llama compressed_tensors W8A8": (14, "identical"),
    NVFP4: (14, "identical"),
    "llama modelopt NVFP4_MLP_ONLY": (6, "identical"),
    "llama modelopt MXFP4_DEFAULT": (14, "identical"),
    "llama modelopt FP8_PER_CHANNEL_PER_TOKEN": (14, "valid"),
    "llama modelopt FP8_2D_BLOCKWISE_WEIGHT_ONLY": (14, "valid"),
    "llama modelopt INT8_SMOOTHQUANT": (14, "smoothed"),
    "mixtral modelopt NVFP4_DEFAULT": (32, "identical"),
    "gpt-oss modelopt NVFP4_DEFAULT": (12, "identical"),
    "llama bitsandbytes nf4": (14, "identical"),
    "llama bitsandbytes nf4 nested": (14, "nearest"),
    "llama bitsandbytes fp4 bf16": (14, "identical"),
    "gpt2 bitsandbytes nf4": (8, "identical"),
    "llama mlx nvfp4": (16, "identical"),
    "llama mlx mxfp8": (16, "identical"),
    "llama deepseek": (14, "valid"),
    "gpt-oss gpt_oss": (4, "valid"),
    "tied-qwen2 modelopt INT4_AWQ": (14, "smoothed"),
    "gemma3 modelopt INT4_AWQ": (14, "smoothed"),
    "phi3 modelopt INT8_SMOOTHQUANT": (8, "smoothed"),
    "olmo2 modelopt INT4_AWQ": (14, "smoothed"),
    "cohere modelopt INT8_SMOOTHQUANT": (14, "smoothed"),
    "opt modelopt INT4_AWQ": (12, "smoothed"),
    "gpt-neox bitsandbytes nf4": (8, "identical"),
    "granite-moe modelopt NVFP4_DEFAULT": (32, "identical"),
    "qwen3-moe modelopt NVFP4_DEFAULT": (32, "identical"),
    "qwen3-next modelopt NVFP4_DEFAULT": (36, "identical"),
    "deepseek-v3 modelopt NVFP4_DEFAULT": (28, "identical"),
    "llava bitsandbytes nf4": (28, "identical"),
}

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_with_and_without_its_original(shelf, name):
    alone = audits.audit(audits.AuditRequest(shelf[name], strict=True))
    against = audits.audit(audits.AuditRequest(shelf[name], shelf[name.split()[0]], strict=True))
    assert (alone.exit_code, against.exit_code) == (0, 0)
    quantized = [result.module for result in against.results if result.module.scheme]
    assert (len(quantized), max((each.step for each in quantized), key=lambda step: step.rank)) == SOUND[name]


@pytest.mark.parametrize("name", ["llama compressed_tensors W4A16_ASYM", "llama bitsandbytes nf4 nested"])
def test_the_error_is_that_of_the_weight_that_transformers_loads(shelf, name):
    model = load(shelf[name])
    loaded = model.get_submodule(UP)
    model(torch.zeros(1, 1, dtype=torch.long))
    weight = loaded(torch.eye(256, dtype=torch.bfloat16)).T.float()
    original = load_file(shelf["llama"] / "model.safetensors")[f"{UP}.weight"].float()
    (result,) = audits.audit(audits.AuditRequest(shelf[name], shelf["llama"], [UP])).results
    assert result.module.error == pytest.approx(((weight - original).norm() / original.norm()).item(), rel=2e-3)


def test_a_weight_that_nothing_explains_fails_unless_that_is_allowed(shelf):
    rotated = Path(shutil.copytree(shelf["llama"], "rotated"))
    with tensors_of(rotated) as tensors:
        rotation = torch.linalg.qr(torch.randn(256, 256, generator=torch.Generator().manual_seed(0))).Q
        tensors[f"{UP}.weight"] = (tensors[f"{UP}.weight"].float() @ rotation).bfloat16()
    finished, document = results_of("audit", shelf[NVFP4], "--original", rotated)
    assert (finished.code, causes_in(document)) == (1, {"unexplained-distance"})
    assert "--allow unexplained-distance accepts that" in finished.out
    allowed = samebits(
        "audit", shelf[NVFP4], "--original", rotated, "--allow", "unexplained-distance", "--html", "page"
    )
    assert (allowed.code, "PASSED, only because --allow accepts unexplained-distance" in allowed.out) == (0, True)
    assert '<h1 class="warning">PASSED' in Path("page").read_text()


def test_every_report_names_the_module_and_shows_its_first_bad_block(shelf):
    folder = Path(shutil.copytree(shelf[NVFP4], "broken"))
    name = "model.layers.1.mlp.<b>up|proj"
    with tensors_of(folder) as tensors:
        tensors[f"{UP}.weight_scale"].view(torch.uint8)[200, 3] = 0x7F
        tensors |= {key.replace("up_proj", "<b>up|proj"): tensor for key, tensor in tensors.items()}
    reports = ("--html", "page.html", "--markdown", "summary.md", "--junit", "junit.xml")
    finished, document = results_of("audit", folder, "--original", shelf["llama"], *reports)
    assert finished.code == 1
    assert f"{UP} is wrong: weight_scale holds NaN or Inf (1 block)" in finished.out
    assert "Row 200, block 3" in finished.out and "By kind" not in finished.out
    in_full = samebits("audit", folder, "--original", shelf["llama"], "--verbose").out
    for text in (in_full, Path("page.html").read_text(), Path("summary.md").read_text()):
        assert all(part in text for part in ("Row 200, block 3", "The worst modules", "By kind", "By layer"))
    page = Path("page.html").read_text()
    assert "Error by layer and projection" in page
    assert "<b>" not in page
    failures = [case.get("name") for case in ElementTree.parse("junit.xml").iter("testcase") if len(case)]
    without_original = name.replace(".1.", ".0.")
    assert failures == [f"nvfp4 {each}" for each in (without_original, name, UP)]
    verdicts = {result["case"]: result["verdict"] for result in document["results"] if result["causes"]}
    assert verdicts == dict.fromkeys((UP, name, without_original), "wrong")


def test_shards_merge_into_the_whole(shelf):
    load(shelf["llama"]).save_pretrained("sharded", max_shard_size="600KB")
    command = ("audit", shelf["llama bitsandbytes nf4"], "--original", "sharded")
    _, whole = results_of(*command)
    for number in (1, 2, 3):
        assert samebits(*command, "--shard", f"{number}/3", "--json", f"{number}.json").code == 0
    assert samebits("merge", "1.json", "2.json", "3.json", "--json", "merged.json.gz").code == 0
    assert json.loads(gzip.decompress(Path("merged.json.gz").read_bytes()))["results"] == whole["results"]

    short = samebits("merge", "1.json", "3.json")
    assert (short.code, "Shard 2/3 is missing" in short.out) == (1, True)
    samebits("audit", shelf[NVFP4], "--original", "sharded", "--shard", "2/3", "--json", "2.json")
    assert_usage_error(samebits("merge", "1.json", "2.json", "3.json"), "different checkpoints")


@pytest.mark.parametrize("changed", ["checkpoint", "original"])
def test_a_part_of_a_model_that_differs_in_one_byte_does_not_merge(shelf, changed):
    command = ("audit", shelf.copy_of(NVFP4), "--original", shelf.copy_of("llama", "original"))
    samebits(*command, "--shard", "1/2", "--json", "1.json")
    with tensors_of(Path(changed)) as tensors:
        tensors[f"{UP}.weight"].view(torch.uint8)[-1, -1] ^= 1
    samebits(*command, "--shard", "2/2", "--json", "2.json")
    assert_usage_error(samebits("merge", "1.json", "2.json"), "different checkpoints")


def test_audits_in_format_1_merge_with_the_verdicts_that_they_had():
    parts = sorted((DATA / "format-1").glob("audit-*-of-2.json.gz"))
    finished, document = results_of("merge", *parts, "--html", "page.html")
    stored = [result for part in parts for result in json.loads(gzip.decompress(part.read_bytes()))["results"]]
    assert (finished.code, finished.out.splitlines()[-1]) == (0, "PASSED: 1 warning, 22 valid, 5 identical")
    merged = {result["case"]: result for result in document["results"]}
    later_fields = {"losses": [], "drawn": None, "model_shape": [], "input_options": [], "arithmetic": {}}
    for result in stored:
        module = result["module"] | {"ratio": None, "is_stored": True}
        causes = [cause | {"errors": None} for cause in result["causes"]]
        assert merged[result["case"]] == result | later_fields | {"module": module, "causes": causes}


def test_one_fault_in_every_weight_is_said_once(shelf):
    folder = shelf.copy_of(NVFP4)
    with tensors_of(folder) as tensors:
        tensors |= {name: (each >> 4) | (each << 4) for name, each in tensors.items() if each.dtype == torch.uint8}
    finished = samebits("audit", folder, "--original", shelf["llama"])
    assert finished.out.startswith("FAILED: in this checkpoint, 14 modules are wrong.")
    assert finished.out.count("All 14 weights are wrong") == 1
    assert finished.out.count("its relative error is") == 1
    assert samebits("audit", folder, "--original", shelf["llama"], "--verbose").out.count("_proj is wrong: ") == 14


def test_the_last_line_of_an_audit_alone_says_that_nothing_was_compared(shelf):
    last = samebits("audit", shelf[NVFP4]).out.splitlines()[-1]
    assert last.startswith("PASSED") and "valid" not in last
    assert last.endswith("The weights were not compared with anything; to do so, add --original FOLDER")


def test_an_audit_that_reads_no_quantized_module_does_not_pass(shelf):
    finished = samebits("audit", shelf[NVFP4], "--original", shelf["llama"], "--tensors", "*norm*")
    assert (finished.code, "No quantized module was read" in finished.out) == (2, True)


@pytest.mark.parametrize("inner", ["text_encoder", "snapshots/0123abcd"])
def test_the_root_of_a_pipeline_or_of_a_cached_repository_names_its_model(shelf, inner):
    shelf.copy_of(NVFP4, f"root/{inner}")
    assert_usage_error(samebits("audit", "root"), f"give the folder root/{inner}")


def test_tensors_chooses_modules(shelf):
    _, document = results_of("audit", shelf[NVFP4], "--tensors", "*.1.*.up_proj.weight")
    assert [result["case"] for result in document["results"]] == [UP]
    assert_usage_error(samebits("audit", shelf[NVFP4], "--tensors", "lora"), "no tensor's name matches 'lora'")


def test_an_interrupted_audit_keeps_its_results(shelf):
    def advance(done, total, module):
        if module == UP:
            raise KeyboardInterrupt

    run = audits.audit(audits.AuditRequest(shelf[NVFP4]), advance=advance)
    assert (run.exit_code, run.results[-1].case) == (130, UP)


def test_the_folders_are_only_read_and_their_code_is_not_run(shelf):
    folders = [Path(shutil.copytree(shelf[name], name)) for name in (NVFP4, "llama")]
    for folder in folders:
        (folder / "modeling.py").write_text("open('ran', 'w')")
        with json_of(folder / "config.json") as config:
            config["auto_map"] = {"AutoConfig": "modeling.Config"}

    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path().rglob("*")}

    before = state()
    assert samebits("audit", folders[0], "--original", folders[1]).code == 0
    assert state() == before


def in_two_shards(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{1 + ('.1.' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / "model-00002-of-00002.safetensors"


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1000])


def setting(*keys, value):
    def change(folder):
        with json_of(folder / "config.json") as section:
            for key in keys[:-1]:
                section = section[key]
            section[keys[-1]] = value

    return change


def only_gguf(folder):
    (folder / "model.safetensors").rename(folder / "model.gguf")


CONFIG = "quantization_config"
BAD_INPUT = {
    "00002.safetensors: truncated": lambda folder: truncate(in_two_shards(folder)),
    "00002.safetensors: no such file": lambda folder: in_two_shards(folder).unlink(),
    "config.json: damaged": lambda folder: truncate(folder / "config.json"),
    "config.json: no such file": lambda folder: (folder / "config.json").unlink(),
    "quantization_config is missing": setting(CONFIG, value=None),
    "quantization_config.ignore must be a list": setting(CONFIG, "ignore", value="lm_head"),
    "no regular expression": setting(CONFIG, "ignore", value=["re:("]),
    "does not read the quant_method hqq": setting(CONFIG, "quant_method", value="hqq"),
    "does not read int1 weights": setting(CONFIG, "config_groups", "group_0", "weights", "num_bits", value=1),
    "makes transformers load other.safetensors": setting("transformers_weights", value="other.safetensors"),
    "it is no GGUF file": only_gguf,
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_gets_one_line(shelf, cause):
    folder = Path(shutil.copytree(shelf["llama compressed_tensors W4A16"], "checkpoint"))
    BAD_INPUT[cause](folder)
    assert_usage_error(samebits("audit", folder), cause)


def test_the_wrong_folder_gets_one_line(shelf):
    assert_usage_error(samebits("audit", shelf["llama"]), "is not quantized")
    assert_usage_error(samebits("audit", shelf[NVFP4], "--original", shelf[NVFP4]), "before quantization")
    assert_usage_error(samebits("audit", shelf[NVFP4], "--original", shelf["mixtral"]), "model_type is mixtral")
    shutil.copytree(shelf["gpt2"], "bare", ignore=lambda *_: ["config.json"])
    assert_usage_error(samebits("audit", shelf[NVFP4], "--original", "bare"), "another architecture", "down_proj")


def test_a_config_that_windows_saved_gives_the_same(shelf):
    folder = Path(shutil.copytree(shelf[NVFP4], "checkpoint"))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert results_of("audit", folder)[1]["results"] == results_of("audit", shelf[NVFP4])[1]["results"]


def test_the_index_is_held_against_the_shards(shelf):
    folder = Path(shutil.copytree(shelf[NVFP4], "checkpoint"))
    in_two_shards(folder)
    assert samebits("audit", folder, "--strict").code == 0
    with json_of(folder / "model.safetensors.index.json") as index:
        del index["weight_map"][f"{UP}.input_scale"]
    finished = samebits("audit", folder)
    assert (finished.code, f"{UP} is wrong: " in finished.out and "[index-mismatch]" in finished.out) == (1, True)
