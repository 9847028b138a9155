import hashlib
import json

import pytest
import torch
from support import DATA, same_bits, task

from samebits.backends import Recipe, UsageError
from samebits.backends.spec.formats import raw_bits
from samebits.cases import sweep
from samebits.cases.case import Case
from samebits.cases.suites import SUITES
from samebits.cases.variations import (
    dirty_memory,
    every_other_row,
    leading_columns,
    misaligned,
    offset,
    transposed,
)

PINNED = json.loads((DATA / "case-digests.json").read_text())
FROM_MODELS = json.loads((DATA / "model-digests.json").read_text())
WITH_OPERANDS = json.loads((DATA / "operand-digests.json").read_text())


def digest(recipe, case, device="cpu"):
    return hashlib.sha256(raw_bits(task(recipe, case, device).values).cpu().numpy().tobytes()).hexdigest()[:12]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", PINNED)
def test_a_case_id_gives_the_same_bits_for_good(recipe, device):
    """Users store case ids. If this fails, undo the change; never renew the digests."""
    assert {case: digest(recipe, case, device) for case in PINNED[recipe]} == PINNED[recipe]


def digest_with_operands(recipe, case, device="cpu"):
    tensors = task(recipe, case, device).operands().values()
    return hashlib.sha256(b"".join(raw_bits(each).cpu().numpy().tobytes() for each in tensors)).hexdigest()[:12]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", WITH_OPERANDS)
def test_and_the_same_operands(recipe, device):
    assert {case: digest_with_operands(recipe, case, device) for case in WITH_OPERANDS[recipe]} == WITH_OPERANDS[recipe]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", FROM_MODELS)
def test_and_so_do_those_from_models(recipe, device):
    found = {
        case: digest(recipe, case, device) + digest_with_operands(recipe, case, device) for case in FROM_MODELS[recipe]
    }
    assert found == FROM_MODELS[recipe]


def test_normal_values_are_normal_out_to_the_tails():
    x = task("fp8", "normal/2048x2048/fp32/0").x.double()
    assert abs(x.mean()) < 2e-3 and abs(x.std() - 1) < 2e-3
    for level in (1, 2, 3, 4):
        expected = x.numel() * torch.special.erfc(torch.tensor(level / 2**0.5))
        assert abs((x.abs() > level).sum() - expected) < 4 * expected**0.5
    other = task("fp8", "normal/2048x2048/fp32/1").x
    assert abs((x * other).mean()) < 2e-3 and abs((x[:, 1:] * x[:, :-1]).mean()) < 2e-3


def test_classic_is_torchs_own_randn():
    torch.manual_seed(3)
    assert same_bits(task("nvfp4", "classic/1024x1024/bf16/3").x, torch.randn(1024, 1024, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", SUITES)
def test_ids_parse_back(name):
    recipe = Recipe.parse((*SUITES[name].recipes, "mxfp4")[0])
    cases = SUITES[name].cases(recipe, 7, True)
    assert cases and [Case.parse(case.id) for case in cases] == cases


@pytest.mark.parametrize(
    "text", ["ties", "tys/8x8/bf16/0", "ties/8x8/fp64/0", "ties/128x8/bf16/0/tokens=2", "ties/8/fp32/0/align=x"]
)
def test_bad_ids_are_refused(text):
    with pytest.raises(UsageError):
        Case.parse(text)


@pytest.mark.parametrize("make_view", [transposed, every_other_row, leading_columns, offset, misaligned])
def test_views_hold_the_same_values_in_other_memory(make_view):
    x = task("fp8", "normal/6x256/bf16/0").x
    view = make_view(x)
    assert same_bits(view, x) and (not view.is_contiguous() or view.storage_offset())


def test_dirty_memory_is_dirty_and_is_put_back():
    with dirty_memory():
        assert torch.empty(9, dtype=torch.uint8).tolist() == [255] * 9
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("size", [2, 16, 128])
def test_a_sweep_holds_every_pair_however_it_is_cut(size):
    amaxes = range(3, 150)
    bits = torch.empty((sum(-(-2 * (amax + 1) // (size - 1)) for amax in amaxes), size), dtype=torch.int16)
    sweep.fill_blocks(bits[:100], amaxes, 0)
    sweep.fill_blocks(bits[100:], amaxes, 100)
    pairs = {(block[0], element & 0xFFFF) for block in bits.tolist() for element in block[1:]}
    assert pairs == {(amax, element | sign) for amax in amaxes for element in range(amax + 1) for sign in (0, 0x8000)}


def test_the_parts_of_a_sweep_join_up_and_the_report_counts_their_pairs():
    recipe = Recipe.parse("mxfp4")
    parts = sweep.parts(recipe, "bf16")
    assert [part.first_block for part in parts[1:]] == [part.first_block + part.blocks for part in parts[:-1]]
    assert sum(part.blocks for part in parts) == sum(-(-2 * (amax + 1) // 31) for amax in range(0x7F80))
    assert f"({0x7F80 * 0x7F81:,} pairs)" in sweep.coverage(recipe, "bf16")
    assert len({part.amaxes[-1] for part in sweep.parts(Recipe.parse("nvfp4"), "bf16")}) == 128
    assert "four-over-six selection" in sweep.coverage(Recipe.parse("nvfp4:rule=mse"), "bf16")
