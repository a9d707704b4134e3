"""Turning the expressions of an unfinished cell into routes that a rank can follow."""

from __future__ import annotations

import ast
import contextlib

from ...protocol.completion import Move, Route, Step
from ..parsing.words import parse

_ENDINGS = ("", " pass", ")", "): pass", "]", "}")  # what might make a statement of one line
_LINES_READ = 500
_LITERALS = {ast.JoinedStr: "str", ast.List: "list", ast.ListComp: "list", ast.Dict: "dict"}
_CALL, _ANY_ITEM = Step(Move.CALL), Step(Move.ITEM)


class Bindings:
    """The names that the lines above the cursor would bind, had they run."""

    def __init__(self, code: str) -> None:
        self.routes: dict[str, Route] = {}  # empty where only the name is known
        for line in code.splitlines()[-_LINES_READ:]:
            if tree := next(filter(None, (parse(line.strip() + end) for end in _ENDINGS)), None):
                for node in ast.walk(tree):
                    self._note(node)

    def subjects(self, expression: str) -> tuple[Route, ...]:
        """By way of the live variable, and then of what the cell would make it."""
        tree = parse(expression)
        if not (tree and tree.body and isinstance(statement := tree.body[0], ast.Expr)):
            return ()
        route = _route(statement.value)
        return tuple(dict.fromkeys(filter(None, (route, self._expanded(route)))))

    def _expanded(self, route: Route) -> Route:
        bound = route and self.routes.get(str(route[0].key))
        return bound + route[1:] if bound else route

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([ast.Name(name)], value):
                self.routes[name] = self._expanded(_route(value))
            case ast.For(ast.Name(name), values) | ast.comprehension(ast.Name(name), values):
                route = self._expanded(_route(values))
                self.routes[name] = route and (*route, _ANY_ITEM)
            case ast.Import(aliases):
                for alias in aliases:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.routes[alias.asname or module] = (Step(Move.MODULE, module),)
            case ast.ImportFrom(module, aliases):
                for alias in aliases:
                    route = (Step(Move.MODULE, module), Step(Move.ATTRIBUTE, alias.name))
                    self.routes[alias.asname or alias.name] = route
            case (
                ast.Name(name, ast.Store())
                | ast.arg(name)
                | ast.FunctionDef(name)
                | ast.AsyncFunctionDef(name)
                | ast.ClassDef(name)
            ):
                self.routes.setdefault(name, ())


def _route(node: ast.expr) -> Route:
    """Empty for what cannot be followed, such as a sum."""
    steps: list[Step] = []
    while True:
        match node:
            case ast.Attribute(node, name):
                steps.append(Step(Move.ATTRIBUTE, name))
            case ast.Subscript(node, index):
                steps.append(Step(Move.ITEM, _key(index)))
            case ast.Call(node):
                steps.append(_CALL)
            case ast.Name(name):
                return (Step(Move.VARIABLE, name), *reversed(steps))
            case ast.Constant(value):
                return (Step(Move.VARIABLE, type(value).__name__), _CALL, *reversed(steps))
            case _:
                cls = _LITERALS.get(type(node))
                return (Step(Move.VARIABLE, cls), _CALL, *reversed(steps)) if cls else ()


def _key(index: ast.expr) -> str | int | None:
    with contextlib.suppress(ValueError, TypeError):  # it is no literal
        if isinstance(key := ast.literal_eval(index), str | int):
            return key
    return None
