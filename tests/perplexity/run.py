"""Quantizes SmolLM2, damages copies, and holds each audit against the copy's perplexity.

What is done is kept in the folder, so a run that was stopped goes on where it was. After a change to the audit,
delete `compared` and `alone` in it: the perplexities still hold.
"""

import argparse
import json
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDITS = ("compared", "alone")


def audited(path, original):
    """In a process of its own, whose memory is then the audit's. What is wrong in one layer is wrong in the whole."""
    from samebits.backends.errors import UsageError
    from samebits.harness.audit.run import AuditRequest, audit

    for tensors in (["*.11.*"], []):
        try:
            run = audit(AuditRequest(path, original, tensors))
            code, causes = run.exit_code, sorted({cause.id for result in run.results for cause in result.causes})
        except UsageError as error:
            code, causes = 2, [str(error)]
        if code == 1:
            break
    return {"exit": code, "causes": causes, "gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def written(root, original, method, damage, folder):
    """The copy, and the path to audit."""
    import torch

    from .checkpoints import METHODS, folder_of
    from .damages import DAMAGES

    torch.manual_seed(0)
    source = folder_of(root, method)
    copy = METHODS[method].copy(source, original)
    if damage == "sound":
        return copy, next(source.glob("model.gguf"), source)
    DAMAGES[damage](copy)
    return copy, copy.save(folder)


def trial(root, original, method, damage, audits):
    """None if the damage does not apply to the format."""
    from .copies import Inapplicable

    records = {kind: root / kind / f"{method}, {damage}.json" for kind in ("perplexities", *audits)}
    if missing := [kind for kind, record in records.items() if not record.exists()]:
        context = get_context("forkserver")
        context.set_forkserver_preload(["samebits.harness.audit.run"])
        with tempfile.TemporaryDirectory() as scratch:
            try:
                copy, path = written(root, original, method, damage, Path(scratch))
            except Inapplicable:
                return None
            for kind in missing:
                if kind == "perplexities":
                    found = copy.perplexity(path)
                else:
                    with ProcessPoolExecutor(1, context) as pool:
                        found = pool.submit(audited, path, original if kind == "compared" else None).result()
                records[kind].write_text(json.dumps(found))
    return {kind: json.loads(record.read_text()) for kind, record in records.items()}


def main():
    from huggingface_hub import snapshot_download

    from .checkpoints import METHODS, produce
    from .damages import DAMAGES
    from .report import report

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("samebits-out/perplexity"))
    parser.add_argument("--original", type=Path, help=f"a folder that holds {MODEL}, which is otherwise downloaded")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS, metavar="METHOD")
    parser.add_argument("--damages", nargs="*", default=list(DAMAGES), choices=DAMAGES, metavar="DAMAGE")
    parser.add_argument("--audits", nargs="+", default=AUDITS, choices=AUDITS)
    parser.add_argument("--keep", action="store_true", help="only write the damaged copies, to `copies` in the folder")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    root = options.out
    original = options.original or Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    )
    for kind in ("perplexities", *AUDITS):
        (root / kind).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda method: produce(root, original, method), options.methods))
    if options.keep:
        for method, damage in ((method, damage) for method in options.methods for damage in options.damages):
            (folder := root / "copies" / f"{method}, {damage}").mkdir(parents=True, exist_ok=True)
            print(written(root, original, method, damage, folder)[1])
        return 0

    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        waiting = {
            method: {
                name: pool.submit(trial, root, original, method, name, options.audits)
                for name in ("sound", *(options.damages if METHODS[method].is_damaged else ()))
            }
            for method in options.methods
        }
        found = {
            method: {name: each.result() for name, each in trials.items() if each.result()}
            for method, trials in waiting.items()
        }
    return 1 if report(found, options.audits) else 0
