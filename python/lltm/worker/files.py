"""Runs the user's files, with the sizes that `--set` replaces."""

from __future__ import annotations

import ast
import importlib.util
import linecache
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .errors import Refused


def bound_names(node: ast.AST) -> list[str]:
    """What a statement of the module's own scope assigns or imports."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
        return []
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    return [name for child in ast.iter_child_nodes(node) for name in bound_names(child)]


def defined_names(statement: ast.stmt) -> set[str]:
    is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    return {getattr(statement, "name", "")} if is_definition else set(bound_names(statement))


def read_names(statement: ast.stmt) -> set[str]:
    """Also inside its functions, since a later statement may call one."""
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def literal(name: str, text: str) -> ast.expr:
    try:
        return ast.parse(repr(ast.literal_eval(text)), mode="eval").body
    except (ValueError, SyntaxError):
        raise Refused(f"--set {name}={text}: expected a number, or another Python literal such as (3,4)") from None


def with_values(statements: list[ast.stmt], values: dict[str, str]) -> ast.Module:
    """Assigns each value again after every statement that binds its name, so that sizes derived from it follow."""
    body: list[ast.stmt] = []
    for statement in statements:
        body.append(statement)
        for name in values.keys() & bound_names(statement):
            assignment = ast.Assign([ast.Name(name, ast.Store())], literal(name, values[name]))
            body.append(ast.copy_location(assignment, statement))
    return ast.fix_missing_locations(ast.Module(body, []))


class UserFile:
    def __init__(self, path: str, values: dict[str, str]) -> None:
        self.path = path
        self.source = Path(path).read_bytes()
        self.statements = ast.parse(self.source, path).body
        self.names = list(dict.fromkeys(name for statement in self.statements for name in bound_names(statement)))
        self.values = values
        # The names that `resize` has changed for now.
        self.resized: set[str] = set()
        self.code = self.compiled(self.statements, values)
        self.module = ModuleType("")

    def compiled(self, statements: list[ast.stmt], values: dict[str, str]) -> CodeType:
        return compile(with_values(statements, values), self.path, "exec", dont_inherit=True)

    def resize(self, values: dict[str, str]) -> None:
        """Replaces these values until the next call. Only the statements that depend on one run again."""
        self.resized |= values.keys()
        changed, again = self.resized & set(self.names), []
        for statement in self.statements:
            is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
            if is_future or changed & (defined_names(statement) | read_names(statement)):
                again.append(statement)
                changed |= defined_names(statement)
        exec(self.compiled(again, self.values | values), vars(self.module))  # noqa: S102 (running it is the job)
        self.resized = set(values)

    def run(self) -> None:
        """As an import would, so that `if __name__ == "__main__"` is left out."""
        path = Path(self.path).resolve()
        name = path.stem
        if not name.isidentifier() or name in sys.modules or importlib.util.find_spec(name):
            name = f"user_file_{len(sys.modules)}"
        sys.path.insert(0, str(path.parent))
        sys.argv = [self.path]
        # Triton and TorchScript read the source later, perhaps from another working directory.
        linecache.getlines(self.path)
        self.module = sys.modules[name] = ModuleType(name)
        self.module.__file__ = str(path)
        exec(self.code, vars(self.module))  # noqa: S102 (running it is the job)

    def get(self, name: str, remedy: str = "") -> Any:
        found = vars(self.module)
        if not callable(found.get(name)):
            own = [key for key, value in found.items() if getattr(value, "__module__", None) == self.module.__name__]
            raise Refused(f"{self.path} has no class or function `{name}`; it has: {', '.join(own) or 'none'}{remedy}")
        return found[name]

    def sizes(self) -> dict[str, list[int]]:
        """The module-level whole numbers, and tuples of them."""
        values = {name: vars(self.module).get(name) for name in self.names}
        lists: dict[str, list[Any]] = {
            name: list(value) if isinstance(value, tuple | list) else [value] for name, value in values.items()
        }
        is_size = {name: all(type(size) is int and 0 <= size < 2**63 for size in lists[name]) for name in lists}
        return {name: sizes for name, sizes in lists.items() if sizes and is_size[name]}

    def free_sizes(self) -> list[str]:
        """Those that are not computed from another."""
        sizes = self.sizes()
        derived = {name for one in self.statements if read_names(one) & sizes.keys() for name in bound_names(one)}
        return [name for name in sizes if name not in derived]
