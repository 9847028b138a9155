"""Applies the rules to a module. A function with an instruction that cannot be rewritten is refused whole."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .announcements import DECLARATION, Announcement
from .rules import REFUSALS, RULES, SCRATCH, Rewrite
from .syntax import Function, Instruction, Module, target_of

HOPPER = "sm_90a"
BLACKWELL = ("sm_100", "sm_100f", "sm_100a")
"""From the least specific target to the most."""

_STATEMENT = re.compile(
    r"(?<![\w.$%])(?:@\s*(?P<negated>!?)\s*(?P<predicate>[\w$%]+)\s+)?"
    r"(?P<opcode>[a-z]+(?:\s*\.[\w:]+)+)(?P<operands>[^;]*);"
)
_APPROXIMATE = re.compile(r"\b[a-z]\w*(?:\.\w+)*\.(?:approx|full)\b[\w.]*")


def lower(ptx: str, rules: Sequence[Rewrite] = RULES) -> Module:
    """The module for Hopper. Each of its kernels announces itself.

    Triton compiles for Hopper even when its inline asm is Blackwell's. In such a module, a kernel in which nothing
    had to change is a Hopper kernel, and stays silent.
    """
    module = Module.parse(ptx)
    rewriter = _Rewriter(rules)
    refusals = {function.name: reason for function in module.functions if (reason := _refusal(function))}
    functions = [replace(function, body=rewriter.rewrite(function.body)) for function in module.functions]
    if target_of(ptx) in BLACKWELL or rewriter.count:
        helpers = "".join(function.body for function in functions if not function.is_kernel)
        functions = [_announced(function, helpers) for function in functions]
    return refuse(_for_hopper(replace(module, functions=tuple(functions))), refusals)


def refuse(module: Module, reasons: Mapping[str, str]) -> Module:
    """The named functions only say why they were refused, and end their threads."""

    def refused(function: Function) -> Function:
        announcement = Announcement(function.name, refusal=reasons[function.name])
        return replace(function, body=announcement.ptx(first_thread_only=function.is_kernel) + "exit;\n")

    functions = (refused(function) if function.name in reasons else function for function in module.functions)
    return replace(module, functions=tuple(functions))


def refused_kernel(name: str, reason: str) -> str:
    """A module whose kernel `refused` can stand in for any other."""
    body = Announcement(name, refusal=reason).ptx(first_thread_only=True)
    return f".version 8.0\n.target {HOPPER}\n.address_size 64\n{DECLARATION}\n.entry refused() {{{body}exit;\n}}\n"


class _Rewriter:
    def __init__(self, rules: Sequence[Rewrite]) -> None:
        self.count = 0
        self._rules = rules
        self._chosen: dict[tuple[str, int], Rewrite | None] = {}

    def rewrite(self, body: str) -> str:
        return _STATEMENT.sub(self._statement, body)

    def _statement(self, found: re.Match[str]) -> str:
        instruction = Instruction.parse(found["opcode"], found["operands"])
        key = (instruction.opcode, len(instruction.operands))
        if key not in self._chosen:
            self._chosen[key] = next((rule for rule in self._rules if rule.syntax.matches(instruction)), None)
        rule = self._chosen[key]
        if rule is None:
            return found[0]
        self.count += 1
        code = rule.replace(instruction)
        if found["predicate"]:
            opposite = found["predicate"] if found["negated"] else f"!{found['predicate']}"
            code = f"@{opposite} bra $emu_skipped; {code} $emu_skipped:"
        return " ".join(f"{{ {SCRATCH} {code} }}".split())


def _refusal(function: Function) -> str | None:
    for pattern, reason in REFUSALS.items():
        if found := re.search(pattern, function.body):
            return f"it uses {found[0]}, and {reason}"
    return None


def _announced(function: Function, helpers: str) -> Function:
    """A kernel that calls anything is taken to use the approximate instructions of all the module's helpers."""
    if not function.is_kernel:
        return function
    code = function.body + helpers if re.search(r"\bcall\b", function.body) else function.body
    announcement = Announcement(function.name, tuple(sorted(set(_APPROXIMATE.findall(code)))))
    return replace(function, body=announcement.ptx(first_thread_only=True) + function.body)


def _for_hopper(module: Module) -> Module:
    def retargeted(opening: str) -> str:
        opening = re.sub(r"\.target\s.*", f".target {HOPPER}", opening, count=1)
        return re.sub(r"\.address_size\s+64", rf"\g<0>\n{DECLARATION}", opening, count=1)

    if not module.functions:
        return replace(module, tail=retargeted(module.tail))
    first, *others = module.functions
    return replace(module, functions=(replace(first, lead=retargeted(first.lead)), *others))
