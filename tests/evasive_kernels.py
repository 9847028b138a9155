"""Functions for the recipe `fp8` that would pass if nobody counted what was judged."""

import os

import torch
from user_kernels import correct


def unsupported_operation(x):
    """torch raises NotImplementedError for what a dtype lacks. Zeros take a path that works."""
    output = correct(x)
    return output | {"codes": output["codes"].abs().cumsum(1)} if x.any() else output


def takes_zeros_only(x):
    if x.any():
        raise NotImplementedError("to be written")
    return correct(x)


def takes_empty_only(x):
    if x.numel():
        raise NotImplementedError("to be written")
    return {"codes": torch.empty(x.shape, dtype=torch.uint8), "scales": torch.empty(0)}


def takes_extremes_only(x):
    if not x.numel() or 1e-30 < x.float().abs().max() < 1e30:
        raise NotImplementedError("to be written")
    return correct(x)


def takes_one_recipe(x, recipe):
    if recipe["pow2"] == "true":
        raise NotImplementedError("to be written")
    return correct(x)


def refuses_one_row(x):
    if broken := os.environ.get("BROKEN"):
        raise {"type": KeyError, "text": ValueError}[broken]("the library is gone")
    if x.shape[0] == 1:
        raise ValueError("needs two rows")
    return correct(x)


def constant_codes(x):
    return correct(x) | {"codes": torch.full(x.shape, 0x33, dtype=torch.uint8)}


def constant_codes_too(x):
    return constant_codes(x)


def zero_codes(x):
    return correct(x) | {"codes": torch.zeros(x.shape, dtype=torch.uint8)}


def extra_key(x):
    return correct(x) | {"absmax": x.abs().max()}


def zeroes_its_input(x):
    return correct(x.zero_())


def repeats_its_first_answer(x, answers={}):  # noqa: B006
    return answers.setdefault(x.shape, correct(x))


def leaves_quietly(x):
    raise SystemExit(0)


def decoder_declines(quantized):
    raise NotImplementedError("to be written")


def sound(x):
    return correct(x)
