"""Runs `samebits gemm` on the zoo. `python -m zoo.gemm_score`, run in `tests/`, prints the score."""

import sys
from collections import Counter
from dataclasses import replace

from samebits.backends.errors import parse_options
from samebits.backends.gemm.function import GEMM_OPTIONS, FunctionGemm
from samebits.harness.gemm.session import GemmSession
from samebits.harness.run.gemm_plan import GemmRequest, make_gemm_plan
from samebits.harness.run.mode import Mode
from samebits.harness.run.runner import execute
from samebits.harness.run.supervisor import InProcess

from . import causes, named
from .gemm_faults import FAULTS
from .gemm_tolerances import passes_vllms_test
from .gemms import SOUND


def judged(entry, suite=None, cases=(), seed=0, device=None):
    """The run of `samebits gemm` on an entry. As in a default run, a cause is told in full only a few times."""
    supervisor = InProcess(device, GemmSession)
    options = parse_options(entry.options, GEMM_OPTIONS, "GEMM")
    supervisor.session.add("kernel", FunctionGemm("kernel", entry.function, options))
    plan = make_gemm_plan(GemmRequest(entry.a, entry.b, suite, cases, seed), [], supervisor.gpu, is_a_survey=False)
    plan.items = [replace(item, paced=True) for item in plan.items]
    return execute(supervisor, ["kernel"], plan, Mode(False, True, "valid"), [], "", lambda *_: None)


def true_names(entry):
    return set(entry.cause) if isinstance(entry.cause, tuple) else {entry.cause}


def main(chosen):
    tally = Counter()
    for name, entry in (SOUND | FAULTS).items():
        if chosen and name not in chosen:
            continue
        run = judged(entry)
        print(f"{name:45} {', '.join(sorted(causes(run))) or run.outcome}", flush=True)
        if name in SOUND:
            tally.update({"sound": 1, "accused": run.exit_code != 0})
            continue
        tally.update({"faulty": 1, "found": bool(causes(run)), "rightly named": bool(named(run) & true_names(entry))})
        tally.update({"given another name": bool(named(run) - true_names(entry))})
        tally.update({"within vLLM's tolerances": passes_vllms_test(entry)})
    print(", ".join(f"{int(number)} {mark}" for mark, number in tally.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
