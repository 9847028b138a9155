"""Scores `samebits check` on the planted faults, beside ten normal matrices compared exactly with a correct kernel."""

import sys
from collections import Counter

import torch

from . import causes, check, named
from .deployed_faults import DEPLOYED_FAULTS
from .faults import FAULTS
from .field_faults import FIELD_FAULTS
from .fused_faults import FUSED_FAULTS


def seen_by_ten_matrices(fault):
    correct = fault.kernel.__bases__[0]()
    faulty = fault.kernel()
    for seed in range(10):
        torch.manual_seed(seed)
        x = torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
        expected = correct(x.clone())
        given = faulty(x.clone())
        if any(not torch.equal(expected[key].flatten(), given[key].flatten()) for key in expected):
            return True
    return fault.kernel.recipe != correct.recipe  # Against a kernel for the recipe that it claims, it would differ.


def score(title, faults):
    tally = Counter()
    for fault in faults:
        run = check(fault.kernel, fault.options())
        marks = {
            "found": bool(causes(run)),
            "rightly named": fault.cause in named(run),
            "given another name": bool(named(run) - {fault.cause}),
        }
        if faults[0] in FAULTS + FIELD_FAULTS:  # The others need operands, which a matrix alone does not bring.
            marks["seen in ten matrices"] = seen_by_ten_matrices(fault)
        tally.update(marks)
        counts = Counter(cause.id for result in run.results for cause in result.causes)
        print(
            f"{fault.name:30} {', '.join(f'{cause} {n}' for cause, n in counts.most_common()) or 'MISSED'}", flush=True
        )
    print(f"{title}, {len(faults)} faults: " + ", ".join(f"{int(number)} {mark}" for mark, number in tally.items()))


for title, faults in {
    "planted": FAULTS,
    "field": FIELD_FAULTS,
    "deployed": DEPLOYED_FAULTS,
    "fused": FUSED_FAULTS,
}.items():
    chosen = [fault for fault in faults if not sys.argv[1:] or {title, fault.name} & set(sys.argv[1:])]
    if chosen := [fault for fault in chosen if torch.cuda.is_available() or not fault.needs_gpu]:
        score(title, chosen)
