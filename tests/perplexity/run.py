"""Quantizes SmolLM2, damages copies, and holds each audit against the copy's perplexity.

What is done is kept in the folder, so a run that was stopped goes on where it was. After a change to the audit,
delete `audits` in it: the perplexities still hold.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = (
    *("FP8", "NVFP4A16", "MXFP4A16", "W4A16", "gptq W4A16", "awq W4A16_ASYM", "smoothquant W8A8"),
    *("awq gptq W4A16", "smoothquant gptq W8A8", "spinquant W4A16"),
)
SOUND_ONLY = (
    *("FP8_DYNAMIC", "mse W4A16", "mse W8A16", "smoothquant W4A16", "gptq NVFP4A16", "gptq FP8_DYNAMIC", "gptq W8A16"),
    *("random-spinquant W4A16", "running-spinquant gptq W4A16", "quip W4A16"),
)
HERE = Path(__file__).parent


def folder_of(root, method):
    return root / method.replace(" ", "-")


def produce(root, original, method):
    if not (folder_of(root, method) / "config.json").exists():
        command = [sys.executable, HERE.parent / "compressor.py", original, folder_of(root, method), method]
        if (finished := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"{method}: {finished.stderr[-2000:]}")


def with_running_rotations(model, folder):
    """transformers ignores them. They are applied here by compressed-tensors, with the stored matrices."""
    from compressed_tensors.transform import TransformConfig, apply_transform_config
    from safetensors.torch import load_file

    declared = json.loads((folder / "config.json").read_text())["quantization_config"].get("transform_config") or {}
    schemes = declared.get("config_groups", {})
    for scheme in schemes.values():
        scheme["apply"] = [use for use in scheme["apply"] if not use["location"].startswith("weight")]
    if running := {name: scheme for name, scheme in schemes.items() if scheme["apply"]}:
        apply_transform_config(model, TransformConfig(config_groups=running))
        for name, matrix in load_file(folder / "model.safetensors").items():
            if name.endswith(("_input.weight", "_output.weight")):
                model.get_parameter(name).data.copy_(matrix)


def perplexity(folder, original):
    """Infinite if transformers cannot load the copy, or it gives NaN."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = (HERE / "text.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(original)(text, return_tensors="pt").input_ids
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        with_running_rotations(model, folder)
        with torch.no_grad():
            return model(tokens, labels=tokens).loss.exp().nan_to_num(math.inf, math.inf).item()
    except (RuntimeError, ValueError, KeyError, AttributeError):
        return math.inf


def audited(folder, original):
    """In a process of its own, whose memory is then the audit's."""
    from samebits.backends.errors import UsageError
    from samebits.harness.audit.run import AuditRequest, audit

    start = time.process_time()
    try:
        run = audit(AuditRequest(folder, original))
    except UsageError as error:
        return {"exit": 2, "causes": [str(error)], "seconds": 0, "gib": 0, "ratio": 0}
    return {
        "exit": run.exit_code,
        "causes": sorted({cause.id for result in run.results for cause in result.causes}),
        "seconds": time.process_time() - start,
        "gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "ratio": max(result.module.ratio or 0 for result in run.results),
    }


def trial(root, original, method, damage):
    import torch

    from .damages import DAMAGES, OF_STATIC_INPUTS, Copy

    record, measured = (root / kind / f"{method}, {damage}.json" for kind in ("audits", "perplexities"))
    if not record.exists():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            folder = folder_of(root, method)
            if damage != "sound":
                copy, folder = Copy(folder, original), Path(scratch)
                (DAMAGES | OF_STATIC_INPUTS)[damage](copy)
                copy.save(folder)
            context = get_context("forkserver")
            context.set_forkserver_preload(["samebits.harness.audit.run"])
            with ProcessPoolExecutor(1, context) as pool:
                found = pool.submit(audited, folder, original).result()
            if not measured.exists():
                measured.write_text(json.dumps(perplexity(folder, original)))
            record.write_text(json.dumps(found))
    return json.loads(record.read_text()) | {"perplexity": json.loads(measured.read_text())}


def report(found):
    """Gives the number of wrong verdicts."""
    print("| Checkpoint | Perplexity | Audit | Copies | Ruined | of which pass | Milder | of which pass | Slowest |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    mistakes = []
    for method, trials in found.items():
        sound = trials.pop("sound")
        ruined = {name for name, each in trials.items() if each["perplexity"] >= 2 * sound["perplexity"]}
        passed = {name for name, each in trials.items() if not each["exit"]}
        counts = [len(trials), len(ruined), len(ruined & passed), len(trials) - len(ruined), len(passed - ruined)]
        slowest = max((each["seconds"] / sound["seconds"] for each in trials.values()), default=0)
        cells = [*counts, f"{slowest:.1f}x"] if trials else [""] * 6
        verdict = "fails" if sound["exit"] else "passes"
        print(f"| {method} | {sound['perplexity']:.1f} | {verdict} | {' | '.join(map(str, cells))} |")
        mistakes += [f"{method} is sound, and fails: {sound['causes']}"] if sound["exit"] else []
        mistakes += [f"{method}, {name} passes at {trials[name]['perplexity']:.1f}" for name in ruined & passed]
        trials["sound"] = sound
    everything = [(each, trials["sound"]) for trials in found.values() for each in trials.values()]
    worst = max(each["perplexity"] / sound["perplexity"] for each, sound in everything if not each["exit"])
    print(f"\nThe worst copy that passes has {worst:.2f} times the perplexity of its sound checkpoint.")
    print(f"No audit took more than {max(each['gib'] for each, _ in everything):.2f} GiB.", *mistakes, sep="\n")
    return len(mistakes)


def main():
    from huggingface_hub import snapshot_download

    from .damages import DAMAGES, OF_STATIC_INPUTS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("samebits-out/perplexity"))
    parser.add_argument("--original", type=Path, help=f"a folder that holds {MODEL}, which is otherwise downloaded")
    parser.add_argument("--methods", nargs="+", default=[*METHODS, *SOUND_ONLY])
    parser.add_argument("--damages", nargs="*", default=[*DAMAGES, *OF_STATIC_INPUTS])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    root = options.out
    original = options.original or Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    for kind in ("audits", "perplexities"):
        (root / kind).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda method: produce(root, original, method), options.methods))

    def damages_of(method):
        chosen = [name for name in options.damages if name in DAMAGES or method == "FP8"]
        return ["sound", *(chosen if method in METHODS else ())]

    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        waiting = {
            method: {name: pool.submit(trial, root, original, method, name) for name in damages_of(method)}
            for method in options.methods
        }
        found = {method: {name: each.result() for name, each in trials.items()} for method, trials in waiting.items()}
    return 1 if report(found) else 0
