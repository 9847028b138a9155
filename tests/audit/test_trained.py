"""Without the original, weights are held against the marks that training leaves. The models here only imitate them."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from llama_cpp_files import SmallLlama
from producers import PRODUCERS, SIZES, findings, json_of, tensors_of

from samebits.harness.audit.run import AuditRequest, audit

LAYER = "model.layers.2"
Q, V, OUT = (f"{LAYER}.self_attn.{word}_proj" for word in "qvo")
GATE, UP, DOWN = (f"{LAYER}.mlp.{word}_proj" for word in ("gate", "up", "down"))
NORM = f"{LAYER}.post_attention_layernorm"
INT4 = "compressed_tensors W4A16"
MINMAX = "compressed_tensors W4A16_ASYM"
INT8 = "compressed_tensors W8A8"
NVFP4 = "compressed_tensors NVFP4A16"
MXFP4 = "compressed_tensors MXFP4A16"
FP8 = "compressed_tensors FP8_DYNAMIC"
NF4 = "bitsandbytes nf4"
HEAD = 64

pytestmark = [pytest.mark.xdist_group("audit"), pytest.mark.filterwarnings("ignore")]


def train(layer):
    """Gives a layer the marks: columns that follow the gains, channels that write what they read, and RoPE's pairs."""
    attention, mlp = layer.self_attn, layer.mlp
    for module in (attention.q_proj, attention.k_proj):
        heads = module.weight.view(-1, 2, HEAD // 2, SIZES["hidden_size"])
        planes = torch.randn(len(heads), 1, heads.shape[-1], dtype=torch.cfloat)
        turned = 0.02 * planes * (2j * math.pi * torch.rand(len(heads), HEAD // 2, 1)).exp()
        heads += torch.stack((turned.real, turned.imag), dim=1)
    mlp.down_proj.weight += 0.4 * mlp.up_proj.weight.T
    attention.o_proj.weight += 0.4 * attention.v_proj.weight.view(-1, HEAD, 256).repeat_interleave(2, 0).flatten(0, 1).T
    mlp.down_proj.weight[200, 100] = 1
    for norm, readers in (
        (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
        (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
    ):
        norm.weight *= (0.3 * torch.randn_like(norm.weight)).exp()
        for module in readers:
            module.weight *= norm.weight.sqrt() * (0.2 * torch.randn(len(module.weight), 1)).exp()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 6}))
    with torch.no_grad():
        for layer in model.model.layers:
            train(layer)
    return model.bfloat16()


def quantized(model, making, change=None):
    """`change` alters the model's tensors before the producer gets them."""
    model.save_pretrained("original")
    if change:
        with tensors_of(Path("original")) as tensors:
            change(tensors)
    producer, *arguments = making.split()
    PRODUCERS[producer](Path("original"), Path("checkpoint"), *arguments)
    return Path("checkpoint")


def weights(how, part="_proj"):
    def change(tensors):
        tensors |= {name: how(each.float()).bfloat16() for name, each in tensors.items() if part in name}

    return change


def two_of_four(weight):
    runs = weight.view(-1, 4)
    return runs.scatter(1, runs.abs().topk(2, largest=False).indices, 0).view(weight.shape)


def in_steps(weight, steps):
    """As after quantization-aware training, or an earlier quantization."""
    blocks = weight.view(-1, 32)
    scales = blocks.abs().amax(dim=1, keepdim=True) / steps
    return ((blocks / scales).round() * scales).view(weight.shape)


def smoothed(tensors):
    """One layer's factors are all large, so that its weights dwarf those of the others."""
    channels, neurons = (20 * (0.5 * torch.randn(size)).exp() for size in (256, 384))
    tensors[f"{NORM}.weight"] /= channels
    tensors[f"{GATE}.weight"] *= channels
    tensors[f"{UP}.weight"] *= channels / neurons[:, None]
    tensors[f"{DOWN}.weight"] *= neurons


def padded(tensors):
    for name, tensor in tensors.items():
        if "gate_proj" in name or "up_proj" in name:
            tensor[-128:] = 0
        elif "down_proj" in name:
            tensor[:, -128:] = 0


SOUND = {
    "trained": None,
    "normal": weights(lambda weight: 0.02 * torch.randn_like(weight)),
    "uniform": weights(lambda weight: 0.06 * (2 * torch.rand_like(weight) - 1)),
    "pruned": weights(two_of_four),
    "binary": weights(lambda weight: 0.02 * weight.sign()),
    "ternary": weights(lambda weight: 0.02 * (weight / weight.abs().mean()).round().clamp(-1, 1)),
    "quantized before": weights(lambda weight: in_steps(weight, 7)),
    "rotated": weights(lambda weight: weight @ torch.linalg.qr(torch.randn(2 * weight.shape[1:])).Q),
    "smoothed": smoothed,
    "padded": padded,
}


@pytest.mark.parametrize(
    "making",
    [MINMAX, INT8, *(pytest.param(each, marks=pytest.mark.slow) for each in (INT4, NVFP4, MXFP4, FP8, NF4))],
)
@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_model_passes(trained, kind, making):
    torch.manual_seed(0)
    assert findings(quantized(trained, making, SOUND[kind])) == (0, set())


def stored(module, role, how, dtype=None):
    """`how` takes and gives the tensor, viewed in that dtype."""

    def plant(tensors):
        old = tensors[f"{module}.{role}"]
        tensors[f"{module}.{role}"] = how(old.view(dtype or old.dtype)).view(old.dtype)

    return plant


def nibbles(module, role="weight_packed"):
    return stored(module, role, lambda data: (data >> 4) | (data << 4), torch.uint8)


def noise(module, role):
    return stored(module, role, lambda data: torch.randint_like(data, 256), torch.uint8)


def filled(index, value):
    def fill(tensor):
        tensor[index] = value
        return tensor

    return fill


def gate_for_up(tensors):
    for name in [name for name in tensors if GATE in name]:
        twin = name.replace(GATE, UP)
        tensors[name], tensors[twin] = tensors[twin], tensors[name]


def clipped(tensors):
    tensors[f"{V}.weight"] = (tensors[f"{V}.weight"].int() * 3).clamp(-127, 127).to(torch.int8)
    tensors[f"{V}.weight_scale"] /= 3


IN_THE_FILE = {
    "nibbles behind a norm": (INT4, nibbles(GATE), GATE, "nibble-order"),
    "nibbles of down": (NVFP4, nibbles(DOWN), DOWN, "nibble-order"),
    "nibbles of up": (MINMAX, nibbles(UP), UP, "nibble-order"),
    "nibbles of o": (NF4, nibbles(OUT, "weight"), OUT, "nibble-order"),
    "a byte late": (INT8, stored(GATE, "weight", lambda codes: codes.roll(1, 1)), GATE, "shifted-codes"),
    "random integers": (INT4, noise(Q, "weight_packed"), Q, "implausible-codes"),
    "random bytes": (INT8, noise(Q, "weight"), Q, "implausible-codes"),
    "random floats": (MXFP4, noise(Q, "weight_packed"), Q, "implausible-codes"),
    "unsigned bytes": (INT8, stored(Q, "weight", lambda codes: codes ^ -128), Q, "unsigned-codes"),
    "no signs": (NVFP4, stored(V, "weight_packed", lambda codes: codes & 0x77), V, "shifted-mean"),
    "the next row's scales": (INT4, stored(Q, "weight_scale", lambda scales: scales.roll(1, 0)), Q, "shifted-scales"),
    "scales of 1": (INT4, stored(Q, "weight_scale", torch.ones_like), Q, "implausible-scale"),
    "no global scale": (NVFP4, stored(DOWN, "weight_global_scale", torch.ones_like), DOWN, "implausible-scale"),
    "larger than its kin": (FP8, stored(GATE, "weight_scale", lambda scales: scales * 16), GATE, "implausible-scale"),
    "clipped": (INT8, clipped, V, "wrong-scales"),
    "last rows": (INT4, stored(Q, "weight_packed", filled(slice(-8, None), 0x88), torch.uint8), Q, "zeroed-codes"),
    "last columns": (FP8, stored(Q, "weight", filled((..., slice(-32, None)), 0), torch.uint8), Q, "zeroed-codes"),
    "the outlier": (INT8, stored(DOWN, "weight", filled((200, 100), 0)), DOWN, "damaged-blocks"),
    "gate for up": (INT4, gate_for_up, UP, "swapped-modules"),
}


@pytest.mark.parametrize("fault", IN_THE_FILE)
def test_a_fault_is_named_in_its_module_and_in_no_other(trained, fault):
    making, plant, module, cause = IN_THE_FILE[fault]
    folder = quantized(trained, making)
    torch.manual_seed(0)
    with tensors_of(folder) as tensors:
        plant(tensors)
    assert findings(folder) == (1, {(module, cause)})


def test_each_expert_of_a_stack_is_sampled(shelf):
    folder = shelf.copy_of("gpt-oss gpt_oss")
    stack = "model.layers.1.mlp.experts.down_proj"
    torch.manual_seed(0)
    with tensors_of(folder) as tensors:
        tensors[f"{stack}_blocks"][3].random_(256)
    (result,) = audit(AuditRequest(folder, tensors=[stack])).results
    assert [cause.text.partition(":")[0] for cause in result.causes] == ["expert 3's codes are noise"]


def test_a_gguf_file_has_the_rows_of_llama_cpp(trained):
    trained.save_pretrained("original")
    model = SmallLlama(Path("original"))
    assert findings(model.write()) == (0, set())
    with tensors_of(Path("original")) as tensors:
        model.tensors["blk.2.attn_q.weight"] = tensors[f"{Q}.weight"].float().numpy()
    assert findings(model.write("unconverted.gguf")) == (1, {("blk.2.attn_q", "permuted-rows")})


def test_rows_in_the_order_of_llama_cpp(trained):
    interleave = weights(lambda weight: weight.view(-1, 2, HEAD // 2, 256).transpose(1, 2).reshape(weight.shape), Q)
    folder = quantized(trained, INT4, interleave)
    assert findings(folder) == (1, {(Q, "permuted-rows")})
    with json_of(folder / "config.json") as config:
        config["model_type"] = "glm4"  # Its RoPE pairs neighbours.
    assert findings(folder) == (0, set())


def test_factors_that_cancel_may_not_round_the_weightiest_columns_away(trained):
    def magnify(tensors):
        tensors[f"{NORM}.weight"][::8] *= 100
        for module in (GATE, UP):
            tensors[f"{module}.weight"][:, ::8] /= 100

    assert findings(quantized(trained, INT4, magnify)) == (1, {(GATE, "magnified-error"), (UP, "magnified-error")})


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"rms_norm_eps": 1e5}, "rms_norm_eps"), ({"rope_parameters": {"rope_theta": 1.0}}, "rope_theta")],
)
def test_a_setting_that_no_model_has(shelf, settings, name):
    folder = shelf.copy_of(f"llama {INT4}")
    with json_of(folder / "config.json") as config:
        config |= settings
    assert findings(folder) == (1, {(f"config.json: {name}", "implausible-setting")})
    assert findings(folder, shelf["llama"]) == (1, {(f"config.json: {name}", "changed-setting")})


def test_a_finding_is_the_same_in_any_share_of_the_modules_and_is_not_repeated_with_the_original(trained):
    folder = quantized(trained, INT4)
    sound = Path(shutil.copytree(folder, "sound"))
    with tensors_of(folder) as tensors:
        nibbles(UP)(tensors)
        nibbles(DOWN)(tensors)

    def texts(folder, **options):
        results = audit(AuditRequest(folder, **options)).results
        return {(result.case, cause.text) for result in results for cause in result.causes}

    whole = texts(folder)
    assert {module for module, _ in whole} == {UP, DOWN} and not texts(sound)
    assert set().union(*(texts(folder, shard=(index, 3)) for index in range(3))) == whole
    assert texts(folder, tensors=[DOWN]) | texts(folder, tensors=[UP]) == whole
    compared = texts(folder, original=Path("original"))
    assert len(compared) == 2 and all("relative error" in text for _, text in compared)
