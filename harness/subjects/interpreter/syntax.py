# pyright: reportMissingImports=false
"""Python's syntax as Triton's compiler reads it. The interpreter would leave `not mask` and `max(a, b)` to Python.

Kernels are rewritten to call the functions of this module.
"""

import ast
import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

HELPERS = "_samebits"
"""The name by which a kernel knows this module."""

_PORTABLE_LIBDEVICE = "triton.language.extra.libdevice"
_LAUNCH_ORDER = "triton.language.extra.cuda.gdc"


class AsCompiled(ast.NodeTransformer):
    def __init__(self, tritons_own: ast.NodeTransformer) -> None:
        self._tritons_own = tritons_own

    def visit_Module(self, node: ast.Module) -> ast.AST:
        return self._tritons_own.visit(self.generic_visit(node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = [self.visit(statement) for statement in node.body]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _through(callee, node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _through(negation, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.copy_location(ast.Lambda(no_parameters, value), value) for value in node.values]
        return _through(conjunction if isinstance(node.op, ast.And) else disjunction, *operands)

    def visit_For(self, node: ast.For) -> ast.AST:
        is_unrolled = "static_range" in ast.unparse(node.iter)
        self.generic_visit(node)
        if not is_unrolled:
            node.iter = _through(counter, node.iter)
        return node


def _through(helper: Callable[..., Any], *operands: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HELPERS, ast.Load()), helper.__name__, ast.Load())
    return ast.copy_location(ast.Call(function, list(operands), []), operands[0])


def callee(function: Any) -> Any:
    """What the compiler would call. The interpreter knows only the builtins that are reached through `tl`."""
    if function is max or function is min:
        return partial(_extreme, function)
    module = getattr(function, "__module__", None)
    if module == _LAUNCH_ORDER:  # The interpreter runs one launch after another anyway.
        return lambda: None
    if module == _PORTABLE_LIBDEVICE:
        function = getattr(import_module("triton.language.extra.cuda.libdevice"), function.__name__)
    if _needs_semantics(getattr(function, "__func__", function)):
        return partial(function, _semantic=interpreter.interpreter_semantic)
    return function


def _needs_semantics(function: Any) -> bool:
    return inspect.isfunction(function) and function.__name__ != "<lambda>" and _takes_semantics(function)


@cache
def _takes_semantics(function: Any) -> bool:
    return tl.core.is_builtin(function) or "_semantic" in inspect.signature(function).parameters


def _extreme(function: Any, *operands: Any) -> Any:
    if not any(isinstance(each, tl.tensor) for each in operands):
        return function(*operands)
    return reduce(callee(tl.maximum if function is max else tl.minimum), operands)


def negation(operand: Any) -> Any:
    return callee(operand.__not__)() if isinstance(operand, tl.tensor) else not operand


def conjunction(*operands: Callable[[], Any]) -> Any:
    return _joined(operands, "logical_and", decisive=False)


def disjunction(*operands: Callable[[], Any]) -> Any:
    return _joined(operands, "logical_or", decisive=True)


def _joined(operands: Iterable[Callable[[], Any]], method: str, decisive: bool) -> Any:
    """A constant may decide it, and then the rest is not evaluated. Tensors are joined element by element."""
    tensors = []
    value = None
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    return reduce(lambda left, right: callee(getattr(left, method))(right), tensors) if tensors else value


def counter(steps: Any) -> Any:
    """A loop's variable is a tensor, unless the loop is unrolled."""
    return map(interpreter.interpreter_semantic.to_tensor, steps) if isinstance(steps, range) else steps
