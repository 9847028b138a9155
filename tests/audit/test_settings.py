"""The configs, the tokenizer and the other files that lie beside the weights."""

import json
import re
import shutil
from pathlib import Path

import library_facts
import pytest
import sentencepiece
import tokenizers
import transformers
from llama_cpp_files import LLAMA as LLAMA_CPP
from llama_cpp_files import SmallLlama, need_llama_cpp
from producers import causes, findings, json_of, load, tensors_of
from support import assert_usage_error, samebits

from samebits.harness.audit.files import renames
from samebits.harness.audit.gguf.splitting import RULES
from samebits.harness.audit.original.settings import defaults
from samebits.harness.audit.original.settings.configs import differences
from samebits.reports.model import Verdict

LLAMA = "llama compressed_tensors W8A8"

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def wrong(theirs, ours):
    return {key for key, flaw in differences(theirs, ours).items() if flaw and flaw.verdict is Verdict.WRONG}


def saved_again(config):
    return json.loads(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string())


OLD = {"transformers_version": "4.20.0"}
GEMMA3 = {"model_type": "gemma3", "vision_config": {"patch_size": 14}}
GEMMA3["text_config"] = {"num_hidden_layers": 26, "sliding_window_pattern": 3}


@pytest.mark.parametrize(
    ("original", "key", "value"),
    [
        ({"model_type": "bert"}, "is_decoder", True),
        ({"model_type": "gpt2"}, "scale_attn_weights", False),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5}, "use_parallel_residual", False),
        ({"model_type": "t5", "feed_forward_proj": "gated-gelu"}, "dense_act_fn", "relu"),
        ({"model_type": "t5"}, "relative_attention_max_distance", 16),
        ({"model_type": "roberta"}, "pad_token_id", 0),
        (
            {"model_type": "paligemma", "text_config": {"model_type": "gemma"}},
            "text_config.use_bidirectional_attention",
            False,
        ),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "vision_feature_layer", -1),
        ({"model_type": "modernbert"}, "local_attention", 4),
        ({"model_type": "mistral"}, "sliding_window", 8),
        ({"model_type": "llava", "text_config": {"model_type": "mistral"}}, "text_config.rms_norm_eps", 1e-3),
        (GEMMA3, "text_config.query_pre_attn_scalar", 16),
        (GEMMA3, "text_config.layer_types", ["full_attention"] * 26),
        (GEMMA3, "vision_config.hidden_act", "relu"),
    ],
)
def test_a_setting_that_one_config_leaves_out_is_held_against_its_default(original, key, value):
    ours = saved_again(original)
    assert wrong(original | OLD, ours) == wrong(ours, original | OLD) == set()
    section, _, word = key.rpartition(".")
    (ours[section] if section else ours)[word] = value
    assert wrong(original | OLD, ours) == wrong(ours, original | OLD) == {key.removeprefix("text_config.")}


def test_a_newer_diffusers_may_write_its_defaults():
    theirs = {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.30.0"}
    ours = theirs | {"_diffusers_version": "0.44.0", "axes_dims_rope": [16, 56, 56]}
    assert wrong(theirs, ours) == set()
    assert wrong(theirs, ours | {"axes_dims_rope": [32, 48, 48]}) == {"axes_dims_rope"}


@pytest.mark.slow
def test_no_type_of_model_is_accused_for_being_saved_again():
    accused = {}
    for model_type in json.loads(defaults.TABLE.read_text()).keys() & transformers.CONFIG_MAPPING.keys():
        ours = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())
        sections = {key: each for key, each in ours.items() if isinstance(each, dict) and "model_type" in each}
        theirs = {"model_type": model_type} | OLD | sections
        if found := wrong(theirs, ours):
            accused[model_type] = found
    assert not accused


@pytest.mark.slow
def test_the_tables_say_what_the_pinned_libraries_do():
    of_defaults, of_names = (json.loads(table.read_text()) for table in (defaults.TABLE, renames.TABLE))
    assert library_facts.defaults_of_diffusers().items() <= of_defaults.items()
    for model_type in sorted(transformers.CONFIG_MAPPING.keys())[::20]:
        assert library_facts.defaults_of_a_type(model_type).items() <= of_defaults.items()
        assert library_facts.renames_of_a_type(model_type).get(model_type) == of_names.get(model_type)
    for model_type in ("vit", "swin", "gemma3", "qwen2_5_vl", "clip", "llama"):
        for stored, loaded in library_facts.names_of_a_type(model_type)[1].items():
            assert renames.loaded_name(stored, model_type) == renames.loaded_name(loaded, model_type) == loaded


@pytest.mark.parametrize(
    ("model", "stored", "loaded", "code"),
    [
        ("gpt-neox", "embed_out", "lm_head", 1),
        ("vit", "vit.encoder.layer.1.output.dense", "vit.layers.1.mlp.fc2", 1),
        ("llava", "language_model.lm_head", "lm_head", 0),
    ],
)
def test_a_module_that_transformers_renames_must_be_ignored_under_its_new_name(shelf, model, stored, loaded, code):
    folder = shelf.copy_of(f"{model} compressed_tensors_without W8A8 {loaded}")

    def lacks_weights():
        return bool(load(folder, output_loading_info=True)[1]["missing_keys"])

    cause = "targeted-yet-unquantized" if code else "unread-by-transformers"
    assert (findings(folder), lacks_weights()) == ((code, {(stored, cause)}), True)
    with json_of(folder / "config.json") as config:
        config["quantization_config"]["ignore"].append(loaded)
    assert (findings(folder), findings(folder, shelf[model]), lacks_weights()) == ((0, set()), (0, set()), False)


@pytest.mark.parametrize(("old", "new"), [("model.", "model.language_model."), ("mlp.up_proj", "mlp.w3")])
def test_a_llamas_layers_must_have_its_names(shelf, old, new):
    folder = shelf.copy_of("llama compressed_tensors W4A16")
    with tensors_of(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)
    code, found = causes(folder)
    assert (code, "missing-tensor" in found) == (1, True)
    assert load(folder, output_loading_info=True)[1]["missing_keys"]


def test_transformers_5_may_write_that_a_stored_head_is_tied(shelf):
    folder, original = (
        shelf.copy_of("llava compressed_tensors_without W8A8 lm_head"),
        shelf.copy_of("llava", "original"),
    )
    with json_of(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    assert findings(folder, original)[0] == 0
    model = load(original, tie_word_embeddings=True)
    assert not model.lm_head.weight.equal(model.get_input_embeddings().weight)


def test_rope_scaling_replaces_rope_parameters_as_in_transformers():
    theirs = saved_again({"model_type": "llama", "rope_theta": 1e5})
    ours = theirs | {"rope_scaling": {"rope_type": "default"}}
    assert (wrong(theirs, ours), saved_again(ours)["rope_parameters"]["rope_theta"]) == ({"rope_theta"}, 10000)


def test_the_rope_of_sliding_layers_is_compared():
    theirs = {"model_type": "gemma3_text"} | OLD
    ours = saved_again(theirs)
    ours["rope_parameters"]["sliding_attention"] |= {"rope_type": "linear", "factor": 8.0}
    assert "local_rope_type" in wrong(theirs, ours)


def test_a_module_that_transformers_renames_must_be_targeted_under_its_new_name(shelf):
    folder = shelf.copy_of("vit compressed_tensors_without W8A8 classifier")
    for target, found in (("re:vit.layers", (0, set())), ("re:vit.encoder", (1, {"excluded-yet-quantized"}))):
        with json_of(folder / "config.json") as config:
            (group,) = config["quantization_config"]["config_groups"].values()
            group["targets"] = [target]
        assert causes(folder) == found
        assert bool(load(folder, output_loading_info=True)[1]["unexpected_keys"]) == bool(found[0])


@pytest.fixture
def original(shelf):
    """With a byte-level BPE tokenizer, which starts each text with a token."""
    folder = shelf.copy_of("llama", "original")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([Path(__file__).read_text()], 512, 1, False, ["<s>", "</s>", "<turn>", "<spare>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "<turn>{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def swapped(items, one, other):
    return [items[{one: other, other: one}.get(number, number)] for number in range(len(items))]


def replaced(number, value):
    return lambda items: [*items[:number], value, *items[number + 1 :]]


@pytest.mark.parametrize(
    ("key", "change", "code"),
    [
        ("tokens", lambda tokens: swapped(tokens, 300, 301), 1),
        ("tokens", replaced(2, "[PAD2]"), 1),
        ("tokens", replaced(3, "<pad>"), 0),
        ("token_type", replaced(2, 1), 1),
        ("merges", lambda merges: merges[:-1], 1),
        ("pre", lambda _: "llama-bpe", 1),
        ("pre", lambda _: "default", 1),
        ("add_bos_token", lambda _: False, 1),
        ("add_eos_token", lambda _: True, 1),
        ("token_type", lambda types: [3] * len(types), 1),
        ("bos_token_id", lambda _: 3, 1),
        ("eos_token_id", lambda _: 3, 0),
    ],
)
def test_a_ggufs_tokenizer_is_held_against_either_original(original, key, change, code):
    stated = json.loads((original / "tokenizer.json").read_text())["model"]
    model = SmallLlama(original)
    model.tokenizer = "gpt2"
    model.of_the_tokenizer = {
        "tokens": sorted(stated["vocab"], key=stated["vocab"].get),
        "token_type": [3] * 4 + [1] * 508,
        "merges": [" ".join(pair) for pair in stated["merges"]],
        **{"pre": "gpt-2", "add_bos_token": True, "add_eos_token": False, "bos_token_id": 0, "eos_token_id": 1},
    }
    model.template = "<turn>{{ messages }}"
    converted = model.write("original.gguf", "F16")
    assert findings(model.write(), original) == (0, set())
    model.of_the_tokenizer[key] = change(model.of_the_tokenizer[key])
    found = (code, {(f"metadata: tokenizer.ggml.{key}", "changed-tokenizer")})
    assert findings(model.write(), original) == findings(model.write(), converted) == found


@pytest.mark.parametrize("stated", [{}, {"pre": "of-a-fork"}])
def test_a_missing_or_unknown_rule_of_splitting_is_a_warning_alone(shelf, stated):
    model = SmallLlama(shelf["llama"])
    model.tokenizer, model.of_the_tokenizer = "gpt2", {"merges": ["1 2"], **stated}
    assert findings(model.write()) == (0, {("metadata: tokenizer.ggml.pre", "unusable-config")})


@pytest.mark.slow
def test_the_rules_of_splitting_are_those_of_llama_cpps_source():
    need_llama_cpp()
    source = (LLAMA_CPP / "converter/src/llama-vocab.cpp").read_text()
    assert set(re.findall(r'tokenizer_pre == "(.*?)"', source)) == set(RULES)


def test_a_folders_tokenizer_is_held_against_the_originals(shelf, original):
    folder = shelf.copy_of(LLAMA)
    assert findings(folder, original) == (0, set())
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    assert findings(folder, original) == (0, set())
    with json_of(folder / "tokenizer.json") as tokenizer:
        numbers = tokenizer["model"]["vocab"]
        numbers["a"], numbers["b"] = numbers["b"], numbers["a"]
    assert findings(folder, original) == (1, {("tokenizer.json: tokens", "changed-tokenizer")})
    said = samebits("audit", folder, "--original", original).out
    assert said.startswith("FAILED: in this checkpoint, 1 setting is wrong.")
    for damaged in ('{"model": ', r'{"model": {"vocab": {"a": "\ud800"}}}', r'{"model": {"merges": ["\ud800", 1]}}'):
        (folder / "tokenizer.json").write_text(damaged)
        assert_usage_error(samebits("audit", folder, "--original", original), "tokenizer.json")


@pytest.mark.parametrize(("key", "step"), [("pre_tokenizer", "Whitespace"), ("normalizer", "Lowercase")])
def test_the_steps_before_the_tokens_are_compared(shelf, original, key, step):
    folder = shelf.copy_of(LLAMA)
    with json_of(Path(shutil.copy(original / "tokenizer.json", folder))) as tokenizer:
        tokenizer[key] = {"type": step}
    assert findings(folder, original) == (1, {(f"tokenizer.json: {key}", "changed-tokenizer")})


@pytest.mark.parametrize(("name", "is_wrong"), [("GPT2TokenizerFast", False), ("GemmaTokenizer", True)])
def test_a_tokenizers_class_must_fit_its_tokens(shelf, original, name, is_wrong):
    folder = shelf.copy_of(LLAMA)
    shutil.copy(original / "tokenizer.json", folder)
    with json_of(Path(shutil.copy(original / "tokenizer_config.json", folder))) as settings:
        settings["tokenizer_class"] = name
    assert findings(folder, original)[0] == is_wrong


@pytest.mark.parametrize(
    ("change", "code"),
    [({"pad_token_id": 512}, 1), ({"num_attention_heads": 4.0}, 1), ({"max_position_embeddings": 64}, 0)],
)
def test_only_a_setting_that_is_known_to_be_harmless_may_differ(shelf, change, code):
    folder = shelf.copy_of(LLAMA)
    with json_of(folder / "config.json") as config:
        config |= change
    found = findings(folder, shelf["llama"])
    assert (found[0], {name for name, _ in found[1]}) == (code, {f"config.json: {key}" for key in change})


def test_a_tokenizer_that_is_absent_is_noted_and_one_without_its_tokens_is_wrong(shelf, original):
    folder = shelf.copy_of(LLAMA)
    finished = samebits("audit", folder, "--original", original)
    assert (finished.code, "The tokenizers were not compared, since the checkpoint" in finished.out) == (0, True)
    shutil.copy(original / "tokenizer_config.json", folder)
    assert findings(folder, original) == (1, {("tokenizer_config.json: all", "changed-tokenizer")})


def test_the_older_files_of_a_tokenizer_are_read(shelf):
    folder, original = shelf.copy_of(LLAMA), shelf.copy_of("llama", "original")
    lines = iter(Path(__file__).read_text().splitlines())
    with (original / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=200, minloglevel=2
        )
    pieces = sentencepiece.SentencePieceProcessor(str(original / "tokenizer.model")).id_to_piece([*range(200)])
    for tokens, found in ((pieces, set()), (pieces[1:], {("vocab.txt: tokens", "changed-tokenizer")})):
        (folder / "vocab.txt").write_text("\r\n".join(tokens), "utf-8-sig")
        assert findings(folder, original)[1] == found
    (original / "tokenizer.model").write_text("version https://git-lfs")
    assert_usage_error(samebits("audit", folder, "--original", original), "it is no SentencePiece model")


@pytest.mark.parametrize(
    "change", [{}, {"image_mean": [0.48] * 3}, {"do_rescale": False}, {"size": {"height": 384, "width": 384}}]
)
def test_what_prepares_the_inputs_is_compared(shelf, change):
    folder, original = shelf.copy_of(LLAMA), shelf.copy_of("llama", "original")
    (original / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "size": 224}))
    ours = {"image_mean": [0.5] * 3, "size": {"height": 224, "width": 224}, "do_rescale": True} | change
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": ours}))
    assert findings(folder, original)[1] == {(f"processor_config.json: {key}", "changed-setting") for key in change}


SCHEDULER = "scheduler/scheduler_config.json"


@pytest.mark.parametrize(
    ("file", "change", "is_wrong"),
    [
        (SCHEDULER, {"shift": 1.0}, True),
        (SCHEDULER, {"invert_sigmas": True}, True),
        (SCHEDULER, {"time_shift_type": "exponential"}, False),
        ("model_index.json", {"transformer": ["transformers", "T5EncoderModel"]}, True),
        ("model_index.json", {"_class_name": "FluxPipeline"}, True),
        ("model_index.json", {"scheduler": ["diffusers", "DDIMScheduler"]}, True),
    ],
)
def test_a_pipelines_scheduler_is_compared(shelf, file, change, is_wrong):
    scheduler = "FlowMatchEulerDiscreteScheduler"
    for root, name in ((Path("ours"), LLAMA), (Path("theirs"), "llama")):
        shutil.copytree(shelf[name], root / "transformer")
        (root / "scheduler").mkdir()
        (root / SCHEDULER).write_text(json.dumps({"_class_name": scheduler, "shift": 3.0}))
        parts = {"transformer": ["transformers", "LlamaForCausalLM"], "scheduler": ["diffusers", scheduler]}
        (root / "model_index.json").write_text(json.dumps(parts))
    with json_of(Path("ours", file)) as config:
        config |= change
    found = {(f"{file}: {key}", "changed-setting") for key in change if is_wrong}
    assert findings(Path("ours"), Path("theirs")) == (is_wrong, found)
