"""llm-compressor's methods and mlx-lm's conversions, on small models. tests/perplexity/ has a trained one."""

import pytest
import torch
from producers import causes, findings, load, tensors_of
from safetensors.torch import load_file

SOUND = [
    *(f"{model} awq W4A16_ASYM" for model in ("llama", "tied-qwen2", "gemma3", "phi3", "cohere", "qwen3-moe")),
    *(f"{model} smoothquant gptq W8A8" for model in ("llama", "phi3", "cohere", "deepseek-v3")),
    *(
        "llama gptq NVFP4A16",
        "llama mse W4A16",
        "llama smoothquant W8A8",
        "llama spinquant gptq W4A16",
        "tied-qwen2 random-spinquant W4A16",
    ),
    *(f"{model} FP8_DYNAMIC" for model in ("granite-moe", "gpt-oss")),
]
RUNNING = ["llama quip W4A16", "llama running-spinquant W4A16"]
# It has no mapping for these, and uses Llama's.
BROKEN = {"mixtral awq W4A16_ASYM": "block_sparse_moe.gate", "gemma3 smoothquant W8A8": "mlp.gate_proj"}
FOR_VLLM = ["llava FP8_DYNAMIC", "mixtral FP8_DYNAMIC"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("methods"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def made(shelf):
    shelf.compressed([*SOUND, *RUNNING, *BROKEN, *FOR_VLLM])
    return shelf


@pytest.mark.parametrize("name", [*SOUND, *RUNNING])
def test_each_method_passes(made, name):
    warnings = {"running-rotation"} if name in RUNNING else set()
    assert causes(made[name]) == causes(made[name], made[name.split()[0]]) == (0, warnings)


@pytest.mark.parametrize("name", FOR_VLLM)
def test_names_that_only_vllm_reads_are_a_warning(made, name):
    assert causes(made[name]) == causes(made[name], made[name.split()[0]]) == (0, {"unread-by-transformers"})
    assert load(made[name], output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("name", BROKEN)
def test_a_smoothing_by_another_models_mapping_fails(made, name):
    code, found = findings(made[name], made[name.split()[0]])
    assert (code, (f"model.layers.0.{BROKEN[name]}", "uncancelled-smoothing") in found) == (1, True)


@pytest.mark.parametrize("where", [5, (..., 9), (7, slice(32, 48))], ids=["row", "column", "run"])
def test_what_is_lost_after_gptq_shows(made, where):
    folder = made.copy_of("llama smoothquant gptq W8A8")
    with tensors_of(folder) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][where] = 0
    code, found = findings(folder, made["llama"])
    assert (code, {module for module, _ in found}) == (1, {"model.layers.1.mlp.up_proj"})


def test_beside_a_massive_activation_gptq_may_change_only_a_few_codes(made):
    """There it moves a massive column's error onto the next one. Without GPTQ elsewhere, that is damage."""
    name = "model.layers.1.mlp.down_proj"
    for checkpoint, expected in (
        ("llama smoothquant gptq W8A8", set()),
        ("llama smoothquant W8A8", {"damaged-blocks"}),
    ):
        folder = made.copy_of(checkpoint, checkpoint)
        with tensors_of(folder) as ours:
            scaled = load_file(made["llama"] / "model.safetensors")[f"{name}.weight"].float()
            scaled /= ours[f"{name}.weight_scale"].float()
            scaled[:, 1] += 8 * (scaled[:, 0] - scaled[:, 0].round())
            ours[f"{name}.weight"] = scaled.round().clamp(-128, 127).to(torch.int8)
        assert causes(folder, made["llama"])[1] == expected


@pytest.mark.parametrize(("others", "expected"), [(1.5, set()), (0, {"damaged-blocks"})])
def test_gptq_may_bury_a_run_under_the_pattern_that_the_other_rows_errors_have(made, others, expected):
    """As GPTAQ does in SmolLM2, in the columns after a massive activation."""
    folder = made.copy_of("llama smoothquant gptq W8A8")
    generator = torch.Generator().manual_seed(0)
    with tensors_of(folder) as tensors:
        codes = tensors["model.layers.1.mlp.up_proj.weight"]
        sizes = torch.randn(len(codes), 1, generator=generator) * others
        sizes[7] = 45
        pattern = -codes[7, 32:48].float().sign()
        codes[:, 32:48] = (codes[:, 32:48] + sizes * pattern).round().clamp(-128, 127)
    assert causes(folder, made["llama"])[1] == expected


def test_noise_does_not_pass_for_gptq(made):
    folder = made.copy_of("llama smoothquant gptq W8A8")
    with tensors_of(folder) as tensors:
        codes = tensors["model.layers.1.mlp.down_proj.weight"]
        noise = torch.randn(codes.shape, generator=torch.Generator().manual_seed(0)) / 2
        codes.copy_((codes + noise).round().clamp(-128, 127))
    assert findings(folder, made["llama"]) == (1, {("model.layers.1.mlp.down_proj", "unexplained-distance")})


@pytest.mark.parametrize("model", ["mixtral", "granite-moe", "deepseek-v3", "qwen3-next", "gemma3"])
def test_what_mlx_lm_renames_stacks_and_splits_is_found_in_the_original(shelf, model):
    folder = shelf[f"{model} mlx_lm"]
    assert findings(folder) == findings(folder, shelf[model]) == (0, set())
