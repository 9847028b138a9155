"""As much of PTX's grammar as rewriting needs: a module's functions, and the instructions in them."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import product

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DEBUG_INFORMATION = re.compile(r"^\s*\.loc\s.*$|\.section\s+\.debug\w*\s*\{[^}]*\}", re.MULTILINE)
_HEADER = re.compile(
    r'\.(?P<kind>entry|func)\b\s*(?:\([^)]*\))?\s*(?P<name>[\w$%]+)(?:[^{;"]|"[^"]*"\s*;?)*\{',
)
_BRACE = re.compile(r"[{}]")
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
_TYPE = re.compile(r"(?:[busf]|bf|tf)\d+(?:x\d)?|u?e\dm\d(?:x\d)?")


@dataclass(frozen=True)
class Instruction:
    """`cvt.rn.f16.f32 d, a` has the name `cvt`, the qualifier `rn`, the types `f16` and `f32`, and two operands."""

    opcode: str
    operands: tuple[str, ...]

    @staticmethod
    def parse(opcode: str, operands: str) -> "Instruction":
        found = (" ".join(operand.split()) for operand in _OPERAND.findall(operands))
        return Instruction("".join(opcode.split()), tuple(found))

    @cached_property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @cached_property
    def types(self) -> tuple[str, ...]:
        return tuple(word for word in self.opcode.split(".")[1:] if _TYPE.fullmatch(word))

    @cached_property
    def qualifiers(self) -> tuple[str, ...]:
        return tuple(word for word in self.opcode.split(".")[1:] if word not in self.types)


@dataclass(frozen=True)
class Syntax:
    """A line of the ISA's syntax tables. `{.a|.b}` is one of these or nothing, and `(.a|.b)` is one of these."""

    pattern: str
    operands: tuple[int, ...]
    """How many it may have."""
    open: bool = False
    """Whether it may have further qualifiers, such as a state space or cache hints."""

    @cached_property
    def opcodes(self) -> list[str]:
        choices = []
        for part in re.findall(r"\{[^}]*\}|\([^)]*\)|[^{(]+", self.pattern):
            alternatives = part.strip("{}()").split("|")
            choices.append(["", *alternatives] if part.startswith("{") else alternatives)
        return ["".join(parts) for parts in product(*choices)]

    @cached_property
    def _qualifiers(self) -> dict[tuple[str, tuple[str, ...]], list[set[str]]]:
        """By name and types. PTX lets qualifiers stand in any order."""
        found: dict[tuple[str, tuple[str, ...]], list[set[str]]] = {}
        for opcode in self.opcodes:
            form = Instruction(opcode, ())
            found.setdefault((form.name, form.types), []).append(set(form.qualifiers))
        return found

    def matches(self, instruction: Instruction) -> bool:
        if len(instruction.operands) not in self.operands:
            return False
        given = set(instruction.qualifiers)
        forms = self._qualifiers.get((instruction.name, instruction.types), [])
        return any(wanted <= given if self.open else wanted == given for wanted in forms)


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    lead: str
    """All that stands between the previous function and this one's body, its own header included."""
    body: str


@dataclass(frozen=True)
class Module:
    functions: tuple[Function, ...]
    tail: str

    @staticmethod
    def parse(ptx: str) -> "Module":
        """Comments are dropped, and so is debug information, which refers to labels that may not survive."""
        text = _COMMENT.sub(lambda found: found[1] or " ", ptx.rstrip("\0"))
        text = _DEBUG_INFORMATION.sub("", text)
        functions = []
        position = 0
        while header := _HEADER.search(text, position):
            end = _closing_brace(text, header.end())
            lead = text[position : header.end() - 1]
            functions.append(Function(header["name"], header["kind"] == "entry", lead, text[header.end() : end]))
            position = end + 1
        return Module(tuple(functions), text[position:])

    def __str__(self) -> str:
        return "".join(f"{function.lead}{{{function.body}}}" for function in self.functions) + self.tail

    def function_at(self, line: int) -> Function | None:
        """The function in which a line of `str(module)` lies, counted from 1."""
        last_line = 1
        for function in self.functions:
            first_line = last_line + function.lead.count("\n")
            last_line = first_line + function.body.count("\n")
            if first_line <= line <= last_line:
                return function
        return None


def target_of(ptx: str) -> str:
    """Such as `sm_100a`."""
    found = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)
    return found[1] if found else ""


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError("the PTX ends inside a function")
