"""The benchmark's table, and its wrong verdicts."""

import math
from collections import Counter

WORDS = {"compared": "with the original", "alone": "alone"}


def report(found, audits):
    """`found` has each method's trials by damage. Gives the number of wrong verdicts."""
    caught = " | ".join(f"caught {WORDS[audit]}" for audit in audits)
    print(f"| Checkpoint | Perplexity | Ruined copies | {caught} | Milder copies | {caught} |")
    print("|---" + "|--:" * (3 + 2 * len(audits)) + "|")
    mistakes, missed, totals = [], Counter(), Counter()
    for method, trials in found.items():
        sound = trials["sound"]
        if not math.isfinite(sound["perplexities"]):
            mistakes.append(f"{method} is sound, and has no perplexity")
        ruined = {name for name, each in trials.items() if each["perplexities"] >= 2 * sound["perplexities"]}
        counts = Counter()
        for group, names in (("ruined", ruined), ("milder", trials.keys() - ruined - {"sound"})):
            counts[group] = len(names)
            counts.update(
                {(group, audit): sum(bool(trials[name][audit]["exit"]) for name in names) for audit in audits}
            )
        print(f"| {method} | {sound['perplexities']:.1f} | {' | '.join(map(str, counts.values()))} |")
        totals.update(counts)
        for audit in audits:
            passed = sorted(name for name in ruined if not trials[name][audit]["exit"])
            if sound[audit]["exit"]:
                mistakes.append(f"{method} is sound, and fails {WORDS[audit]}: {sound[audit]['causes']}")
            if audit == "compared":
                mistakes += [f"{method}, {name} passes at {trials[name]['perplexities']:.1f}" for name in passed]
            else:
                missed.update(passed)
    print(f"| All | | {' | '.join(map(str, totals.values()))} |\n")
    for audit in audits:
        print(_summary(found, audit, totals["ruined", audit] / max(totals["ruined"], 1)))
    if missed:
        print("Ruined, and not caught alone:", ", ".join(f"{name} ({count})" for name, count in missed.most_common()))
    print(*mistakes, sep="\n")
    return len(mistakes)


def _summary(found, audit, share):
    pairs = [(each, trials["sound"]) for trials in found.values() for each in trials.values()]
    passing = (each["perplexities"] / sound["perplexities"] for each, sound in pairs if not each[audit]["exit"])
    return (
        f"Audited {WORDS[audit]}, {share:.0%} of the ruined copies are caught. The worst copy that passes has "
        f"{max(passing, default=1):.3g} times the perplexity of its checkpoint. "
        f"No audit took more than {max(each[audit]['gib'] for each, _ in pairs):.2f} GiB."
    )
