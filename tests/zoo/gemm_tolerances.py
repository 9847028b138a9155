"""Which faulty GEMMs vLLM's tolerances would pass. `python -m zoo.gemm_tolerances`, run in `tests/`, counts them."""

import inspect

import torch

from samebits.backends.native.layouts import PACKINGS, SCALE_LAYOUTS
from samebits.backends.native.scale_storage import Frame, ScaleStorage
from samebits.backends.native.storage import Storage
from samebits.backends.reference import dequantize, quantize
from samebits.backends.spec import Recipe, Task

from .gemm_faults import FAULTS

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16}
FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
EXPERTS = 4


def operand(side, text, options, x):
    """The arguments that hold a matrix in its declared form, and the float32 values that they stand for."""
    if text in PLAIN:
        return {side: x.to(PLAIN[text])}, x.to(PLAIN[text]).float()
    recipe = Recipe.parse(",".join(part for part in text.split(",") if not part.startswith("experts=")))
    task = Task(recipe, x.bfloat16())
    quantized = quantize(task, {})
    storage = Storage(
        packing=PACKINGS.get(options.get(f"{side}.packed")),
        unsigned=options.get(f"{side}.unsigned") == "true",
        scales=ScaleStorage(SCALE_LAYOUTS[options.get(f"{side}.scales", "linear")]),
    )
    stored = storage.write(quantized, Frame.of(task))
    codes = stored.pop("codes")
    if recipe.blocking.flat:
        codes, stored["scales"] = codes.view(x.shape), stored["scales"].view(len(x), -1)
    if recipe.two_level:
        stored |= {"tensor_scale": quantized.amax / recipe.numerator, "global_scale": recipe.numerator / quantized.amax}
    arguments = {f"{side}_{name}": tensor for name, tensor in stored.items()}
    return arguments | {side: codes.view(FLOAT8.get(recipe.element.name, codes.dtype))}, dequantize(task, quantized)


def stacked(operands):
    arguments, values = zip(*operands, strict=True)
    return {name: torch.stack([each[name] for each in arguments]) for name in arguments[0]}, torch.stack(values)


def gaussian_case(entry, m, n, k):
    """The function's arguments, and their dequantized product. Experts share the rows evenly, and none is idle."""
    generator = torch.Generator().manual_seed(0)
    options = dict(option.split("=") for option in entry.options.split(",") if option)
    parameters = inspect.signature(entry.function).parameters
    x = torch.randn(m, k, generator=generator).to(PLAIN.get(entry.a, torch.bfloat16))
    a, a_values = operand("a", entry.a, options, x)

    def weight():
        return operand("b", entry.b, options, torch.randn(n, k, generator=generator))

    b, b_values = stacked(weight() for _ in range(EXPERTS)) if "experts=" in entry.a else weight()
    others = {"x": x, "bias": torch.randn(n, generator=generator).bfloat16(), "out": torch.zeros(m, n).bfloat16()}
    if "experts=masked" in entry.a:
        a, a_values = stacked(operand("a", entry.a, options, x.roll(expert, 0)) for expert in range(EXPERTS))
        others["counts"] = torch.full((EXPERTS,), m, dtype=torch.int32)
    if "experts=offsets" in entry.a:
        others["offsets"] = torch.linspace(0, m, EXPERTS + 1).int()
        groups = a_values.split(others["offsets"].diff().tolist())
        expected = torch.cat([rows @ values.T for rows, values in zip(groups, b_values, strict=True)])
    else:
        expected = a_values @ b_values.mT
    if "bias" in parameters:
        expected += others["bias"]
    return {name: tensor for name, tensor in (a | b | others).items() if name in parameters}, expected


def passes_vllms_test(entry):
    """At 128x256x512, by the tolerance for its kind of kernel. As there, the reference has the output's dtype."""
    arguments, expected = gaussian_case(entry, 128, 256, 512)
    given = entry.function(**arguments)
    given, expected = given.float(), expected.to(given.dtype).float()
    relative_error = float((given - expected).abs().mean() / expected.abs().mean())
    if entry.a in PLAIN or "fp4" in entry.b:
        return relative_error < 0.04
    if entry.b.startswith("int8"):
        return torch.allclose(given, expected, rtol=0.1, atol=1)
    if "block=row" in entry.b or "block=tensor" in entry.b:
        return torch.allclose(given, expected, rtol=0.5, atol=0.15)
    return relative_error < 0.001


if __name__ == "__main__":
    passed = [name for name, entry in FAULTS.items() if passes_vllms_test(entry)]
    print(*passed, f"vLLM's tolerances pass {len(passed)} of {len(FAULTS)} faults", sep="\n")
