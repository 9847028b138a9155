"""Measures how each library's GEMMs compute, and whose give the same bits, for this machine's part of gemms.json."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from samebits.backends.machine.hardware import has_gpu
from samebits.reports import json_report
from samebits.reports.agreement import agreements
from samebits.reports.wording.gemms import arithmetic

MEASURED = Path(__file__).with_name("gemms.json")
WITH_SWITCHES = "torch,fast-accum=true,transformer_engine,split-accumulator=true"


def measured():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        more = ["--require-backends", WITH_SWITCHES] if has_gpu() else []
        subprocess.run(
            [
                sys.executable,
                "-m",
                "samebits",
                "gemm",
                "--suite",
                "thorough",
                "--cases",
                "normal",
                "--no-shrink",
                "--json",
                file,
                *more,
            ]
        )
        run = json_report.read(file)
    return {
        "machine": f"{run.environment['hardware']}, torch {run.environment['torch']}",
        "versions": {info.name: info.version for info in run.backends if not info.reason},
        "arithmetic": [[cell.text for cell in row] for row in arithmetic(run).rows],
        "agreement": {
            each.family: [
                [group, difference and difference.extent, list(difference.causes) if difference else []]
                for group, difference in zip(each.groups, [None, *each.differences], strict=True)
            ]
            for each in agreements(run)
        },
    }


if __name__ == "__main__":
    places = json.loads(MEASURED.read_text()) if MEASURED.exists() else {}
    places["GPU" if has_gpu() else "CPU"] = measured()
    MEASURED.write_text(json.dumps(places, indent=1, sort_keys=False) + "\n")
