"""Element formats against two independent witnesses, on every code and at every rounding boundary."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from support import backend, same_bits

from samebits.backends import Recipe
from samebits.backends.adapters.bitsandbytes import library_map
from samebits.backends.reference.arithmetic import cast, encode
from samebits.backends.reference.dialects import settle
from samebits.backends.spec.codebooks import CODEBOOKS
from samebits.backends.spec.formats import E2M1, E4M3, E5M2, E8M0, MINIFLOATS
from samebits.harness.judge.rules import interval_of

NUMPY_TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
OCP = [name for name in MINIFLOATS if "fnuz" not in name]  # gfloat lacks AMD's formats.


def around_every_boundary(format):
    levels = torch.tensor(format.levels)
    points = torch.cat(
        (levels, (levels[1:] + levels[:-1]) / 2, levels[[0, -1]] * 1.2, torch.tensor([-0.0, 1e-45, 3e38]))
    )
    return torch.cat([points, *(points.nextafter(torch.tensor(side)) for side in (math.inf, -math.inf))])


@pytest.mark.parametrize("format", [*MINIFLOATS.values(), E8M0], ids=lambda format: format.name)
def test_every_code_decodes_as_in_ml_dtypes_and_gfloat(format):
    import gfloat.formats  # Not at the top, since a GPU runner collects this file and need not have it.

    codes = np.arange(len(format.values), dtype=np.uint8)
    ours = list(map(repr, format.decode(torch.from_numpy(codes)).tolist()))
    assert ours == list(map(repr, codes.view(NUMPY_TYPES[format.name]).astype(np.float32).tolist()))
    if format.name in (*OCP, "e8m0"):
        info = getattr(gfloat.formats, f"format_info_ocp_{format.name}")
        assert ours == [repr(float(gfloat.decode_float(info, int(code)).fval)) for code in codes]


@pytest.mark.parametrize("name", MINIFLOATS)
def test_every_boundary_rounds_as_in_ml_dtypes(name):
    format, values = MINIFLOATS[name], around_every_boundary(MINIFLOATS[name])
    witness = values.clamp(-format.largest, format.largest).numpy().astype(NUMPY_TYPES[name]).view(np.uint8)
    dialect = settle(Recipe.parse("fp8:element=e4m3fnuz" if name not in OCP else "fp8"), {})
    assert cast(values, format, dialect).tolist() == witness.tolist()
    low, high = interval_of(format, torch.from_numpy(witness))
    assert ((low <= values) & (values <= high)).all()


@pytest.mark.parametrize("name", OCP)
@pytest.mark.parametrize(
    ("ours", "theirs"), [("ties-even", "TiesToEven"), ("ties-away", "TiesToAway"), ("truncate", "TowardZero")]
)
def test_every_boundary_rounds_as_in_gfloat(name, ours, theirs):
    import gfloat.formats

    format = MINIFLOATS[name]
    values = around_every_boundary(format)
    info = getattr(gfloat.formats, f"format_info_ocp_{name}")
    witness = [gfloat.round_float(info, value, gfloat.RoundMode[theirs], sat=True) for value in values.tolist()]
    assert format.decode(encode(values, format, ours)).tolist() == witness


def test_e2m1_ties_from_mslk_374():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert E2M1.decode(encode(ties, E2M1)).tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_onnx_quantize_linear_vectors():
    rows = torch.tensor([[0, 2.5, 4.8, 8.6], [-30, -20, 6, 9], [-0.0, -2.5, -4.8, -8.6]]) / torch.tensor(
        [[2], [3], [4]]
    )
    assert E2M1.decode(encode(rows, E2M1)).tolist() == [[0, 1, 2, 4], [-6, -6, 2, 3], [0, -0.5, -1, -2]]
    values = torch.tensor([0, 1, 2, 100000, 200]) / 2
    assert E4M3.decode(encode(values, E4M3)).tolist() == [0, 0.5, 1, 448, 96]
    assert E5M2.decode(encode(values, E5M2)).tolist() == [0, 0.5, 1, 49152, 96]
    assert E2M1.decode(encode(torch.tensor([math.inf, -math.inf, math.nan]), E2M1)).tolist() == [6, -6, 6]


def test_e4m3_overflows_just_above_464():
    values = torch.tensor([464, 464.01])
    assert encode(values, E4M3).tolist() == [0x7E, 0x7E]
    assert encode(values, E4M3, overflow="carry").tolist() == [0x7E, 0x7F]


@pytest.mark.parametrize("name", CODEBOOKS)
def test_maps_equal_those_of_bitsandbytes(name):
    backend("bitsandbytes_cpu")
    assert same_bits(torch.tensor(CODEBOOKS[name].values), library_map(name, torch.device("cpu")))
