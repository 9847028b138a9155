"""Scores `samebits check` on the planted faults, beside ten normal matrices compared exactly with a correct kernel."""

import torch

from . import causes, check
from .faults import FAULTS


def seen_by_ten_matrices(fault):
    correct = fault.kernel.__bases__[0]()
    faulty, device = fault.kernel(), "cuda" if torch.cuda.is_available() else "cpu"
    for seed in range(10):
        torch.manual_seed(seed)
        x = torch.randn(1024, 1024, dtype=torch.bfloat16, device=device)
        expected, given = correct(x.clone()), faulty(x.clone())
        if any(not torch.equal(expected[key].flatten(), given[key].flatten()) for key in expected):
            return True
    return fault.kernel.recipe != correct.recipe  # Against a kernel for the recipe that it claims, it would differ.


faults = [fault for fault in FAULTS if torch.cuda.is_available() or not fault.needs_gpu]
found = named = plain = 0
for fault in faults:
    seen, by_matrices = causes(check(fault.kernel, fault.options())), seen_by_ten_matrices(fault)
    found, named, plain = found + bool(seen), named + (fault.cause in seen), plain + by_matrices
    print(
        f"{fault.name:30} {'ten matrices' if by_matrices else '':13} {' '.join(sorted(seen)) or 'MISSED'}", flush=True
    )
print(f"{len(faults)} faults: check finds {found} and gives the expected cause for {named}; ten matrices find {plain}")
