"""Which variables a cell binds, and which it needs, as far as its text tells."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterable

from IPython.core.inputtransformer2 import TransformerManager


class CellNames(ast.NodeVisitor):
    def __init__(self, *cells: str) -> None:
        """Several cells count as one that runs them in turn."""
        self.bound: set[str] = set()
        self.imported: set[str] = set()  # these are not among the bound
        self.needed: set[str] = set()  # read as it runs, before it has bound them
        self.read: set[str] = set()  # also by the functions that it defines
        self._is_nested = False
        for code in cells:
            # The ranks may have a Python that accepts more.
            with (
                warnings.catch_warnings(),
                contextlib.suppress(SyntaxError, RuntimeError, ValueError),
            ):
                warnings.simplefilter("ignore")
                self.visit(ast.parse(TransformerManager().transform_cell(code)))

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._note_read(node.id)
        elif not self._is_nested:
            self.bound.add(node.id)

    def _note_read(self, name: str) -> None:
        self.read.add(name)
        if not (self._is_nested or name in self.bound or name in self.imported):
            self.needed.add(name)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._visit_all([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> None:
        self._visit_all([node.value, node.target] if node.value else [])

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._note_read(node.target.id)
        self.generic_visit(node)

    def visit_alias(self, node: ast.alias) -> None:
        self.imported.add((node.asname or node.name).partition(".")[0])

    def visit_Global(self, node: ast.Global) -> None:
        self.bound.update(node.names)

    def _visit_scope(self, node: ast.AST) -> None:
        if (name := getattr(node, "name", None)) and not self._is_nested:
            self.bound.add(name)
        was_nested, self._is_nested = self._is_nested, True
        self.generic_visit(node)
        self._is_nested = was_nested

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _visit_scope
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_scope

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)
