"""Tells which part of a user's task has changed: its model or its scoring. None of the code is run."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath


def _attributes(method: ast.FunctionDef) -> Iterator[tuple[str, ast.stmt]]:
    """Each attribute's assignment, and the assignments of the local variables that go into it."""
    assignments = [node for node in ast.walk(method) if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)]

    def names(node: ast.stmt, context: type[ast.expr_context]) -> set[str]:
        return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, context)}

    for node in assignments:
        sources = [node]
        for source in sources:  # which grows
            used = names(source, ast.Load)
            sources += [other for other in assignments if other not in sources and names(other, ast.Store) & used]
        for inner in ast.walk(node):
            if isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store):
                yield from ((inner.attr, source) for source in sources)


def _definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """The functions, classes and constants of a module and of its classes, and the attributes they set, by name."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node.body)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname, ast.Expr(ast.Name(alias.name))) for alias in node.names if alias.asname)
        elif isinstance(node, ast.FunctionDef):
            yield from _attributes(node)
        else:
            names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
            yield from ((name.id, node) for name in names if isinstance(name.ctx, ast.Store))


class TaskCode:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self._definitions: dict[str, list[ast.stmt]] = {}
        self._owners = {"self", "cls"}  # of attributes that may be defined here
        self._others: dict[str, bytes] = {}
        for name, path in sorted(files.items()):
            try:
                body = ast.parse(path.read_bytes()).body if name.endswith(".py") else None
            except (SyntaxError, ValueError):
                body = None
            if body is None:
                self._others[name] = path.read_bytes()
                continue
            self._owners |= set(PurePosixPath(name).with_suffix("").parts)
            self._owners |= {a.asname for n in body if isinstance(n, ast.Import) for a in n.names if a.asname}
            for defined, node in _definitions(body):
                self._definitions.setdefault(defined, []).append(node)

    def _reached(self, *names: str) -> set[str]:
        """These definitions and all that they use, without comments and layout."""
        waiting, seen, found = list(names), set(names), set()
        while waiting:
            for node in self._definitions.get(waiting.pop(), []):
                found.add(ast.dump(node))
                used = {name for inner in ast.walk(node) if (name := self._name(inner))} - seen
                waiting += used
                seen |= used
        return found

    def _name(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return node.attr if ast.unparse(node.value).rpartition(".")[2] in self._owners else ""
        return node.id if isinstance(node, ast.Name) else ""

    def scores_like(self, other: "TaskCode") -> bool:
        return self._reached("score") == other._reached("score")

    def builds_like(self, other: "TaskCode") -> bool:
        """Any file that is not Python may describe the model."""
        parts = ("__init__", "build", "load")
        return self._reached(*parts) == other._reached(*parts) and self._others == other._others
