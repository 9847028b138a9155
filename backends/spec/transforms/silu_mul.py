"""`before=silu-mul`: silu(gate) * up, where each row holds the gates and then the ups."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from .base import ULP, Arithmetic, KnownMistake, Operands, Transform, Value

_SATURATED = 20
"""From this gate on, every float32 sigmoid is exactly 1, and every tanh of half the gate."""

_OTHER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": functional.gelu,
    "GELU's tanh form": lambda gate: functional.gelu(gate, approximate="tanh"),
    "g*sigmoid(1.702*g)": lambda gate: gate * torch.sigmoid(1.702 * gate),
    "g*sigmoid(-g)": lambda gate: gate * torch.sigmoid(-gate),
    "the sigmoid alone": torch.sigmoid,
    "ReLU": functional.relu,
    "the identity": lambda gate: gate,
}
_CLAMPS = {
    text.format(limit): (-limit if "±" in text else -math.inf, limit, "sigmoid" in text)
    for limit in (7, 8, 10, 15, 16, 20, 30, 50, 80)
    for text in ("to ±{}", "to ±{} in the sigmoid", "at {}")
}
COARSE_SIGMOIDS = {f"2^-{bits}": 2.0**-bits for bits in (16, 12, 9, 6, 3)}


class SiluMul(Transform):
    halves = 2
    methods = ("tanh",)
    orders = ("u*g", "u*sigmoid")
    stressed_by = "gates"
    placements: ClassVar[Mapping[str, str]] = {
        "silu(g)*u": "",
        "T(silu(g)*u)": "product",
        "T(T(silu(g))*u)": "silu product",
        "T(silu(g))*u": "silu",
        "T(T(g*T(sigmoid(g)))*u)": "sigmoid silu product",
        "g*T(sigmoid(g))*u": "sigmoid",
        "T(T(g/T(1+T(exp(-g))))*u)": "exp silu product",
        "bf16(silu(g)*u)": "product",
        "bf16(bf16(silu(g))*u)": "silu product",
        "T(g*T(sigmoid(g)))*u": "sigmoid silu",
        "T(g*T(sigmoid(g))*u)": "sigmoid product",
        "T(T(g*T(1/T(1+T(exp(-g)))))*u)": "exp sigmoid silu product",
        "T(T(u*g)*T(sigmoid(g)))": "u*g sigmoid product",
        "T(u*g)*sigmoid(g)": "u*g",
        "T(T(u*g)*sigmoid(g))": "u*g product",
        "T(T(u*g)/T(1+T(exp(-g))))": "u*g exp product",
        "T(T(u*T(sigmoid(g)))*g)": "u*sigmoid sigmoid product",
        "T(u*T(sigmoid(g)))*g": "u*sigmoid sigmoid",
        "T(T(u/T(1+T(exp(-g))))*g)": "u*sigmoid exp product",
        "silu~(g)*u": "tanh",
        "T(silu~(g)*u)": "tanh product",
        "T(T(silu~(g))*u)": "tanh silu product",
    }
    step_names: ClassVar[Mapping[str, str]] = {
        "tanh": "takes the sigmoid from a tanh",
        "exp": "exp(-gate), 1 + exp(-gate)",
        "sigmoid": "sigmoid(gate)",
        "silu": "silu(gate)",
        "u*g": "up * gate",
        "u*sigmoid": "up * sigmoid(gate)",
        "product": "the final product",
    }
    known_mistakes: ClassVar[Mapping[str, KnownMistake]] = {
        "swapped": KnownMistake("swapped-halves", "the second half is taken for the gate, and the first for up"),
        "interleaved": KnownMistake("swapped-halves", "gates and ups are read as alternating columns, not as halves"),
        "no-up": KnownMistake("missing-factor", "the activation is not multiplied by up"),
        "both": KnownMistake("other-activation", "silu is applied to the product of gate and up"),
        **{
            name: KnownMistake("other-activation", f"the activation is {name}, not SiLU") for name in _OTHER_ACTIVATIONS
        },
        **{name: KnownMistake("clamped-gate", f"the gate is clamped {name}") for name in _CLAMPS},
    }

    def compute(self, arithmetic: Arithmetic[Value], given: Operands, mistake: str | None = None) -> Value:
        gate, up = given.x.chunk(2, dim=1)
        if mistake == "swapped":
            gate, up = up, gate
        elif mistake == "interleaved":
            gate, up = given.x[:, 0::2], given.x[:, 1::2]
        elif mistake in ("no-up", "both"):
            gate, up = gate * up if mistake == "both" else gate, torch.ones_like(up)
        first, second = _factors_of_silu(arithmetic, gate, mistake)
        return self.product(arithmetic, "silu", first, second, arithmetic.number(up))

    def earlier_values(self, given: Operands) -> Mapping[str, Tensor]:
        gate, up = given.x.chunk(2, dim=1)
        return {
            "the gate": gate,
            "up": up,
            "silu(gate)": functional.silu(gate),
            "gate * up": gate * up,
            "the input": torch.maximum(gate.abs(), up.abs()),
        }


def _factors_of_silu(arithmetic: Arithmetic[Value], gate: Tensor, mistake: str | None) -> tuple[Value, Value]:
    """The gate and its sigmoid."""
    factor = gate
    if mistake in _CLAMPS:
        least, greatest, in_the_sigmoid_alone = _CLAMPS[mistake]
        gate = gate.clamp(least, greatest)
        factor = factor if in_the_sigmoid_alone else gate
    # A fast exp(g) is off by at most 2 + 1.2|g| steps. That is doubled, and 8 cover the division and the products.
    exp_error = (4 + 2 * gate.abs()) * ULP
    if mistake in _OTHER_ACTIVATIONS:
        other = _OTHER_ACTIVATIONS[mistake](gate)
        error = other.abs() * exp_error + gate.abs() * 4 * ULP
        return arithmetic.number(other, error), arithmetic.number(torch.ones_like(gate))
    if arithmetic.rounds("exp"):
        power = torch.exp(-gate.clamp(min=-100))
        power = arithmetic.after("exp", arithmetic.number(power, power * exp_error.clamp(max=0.5)))
        divisor = arithmetic.after("exp", arithmetic.through(lambda each: 1 + each, power))
        reciprocal = arithmetic.through(torch.reciprocal, divisor, ulps=4)
        return arithmetic.number(factor), arithmetic.after("sigmoid", reciprocal)
    sigmoid = torch.where(gate < _SATURATED, gate.sigmoid(), 1)
    error = sigmoid * ((1 - sigmoid) * exp_error + 8 * ULP)
    if arithmetic.has("tanh"):  # (1 + tanh(g/2)) / 2 is only as exact as the 1 in it.
        sigmoid, error = (each.where(gate > -_SATURATED, 0) for each in (sigmoid, error + 2 * ULP))
    error = torch.where(gate < _SATURATED, error, 0) + COARSE_SIGMOIDS.get(mistake or "", 0)
    return arithmetic.number(factor), arithmetic.after("sigmoid", arithmetic.number(sigmoid, error))
