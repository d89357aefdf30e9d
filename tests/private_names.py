"""An import-linter contract: a name that starts with an underscore is private to its package."""

import ast
import importlib.util
from pathlib import Path

from importlinter import Contract, ContractCheck, output

#: These packages are hidden from users, but every other package may import them.
SHARED = {"oarlock._base", "oarlock._compat"}
#: These have an underscore for other reasons: the methods of a named tuple, and `os._exit`.
PUBLIC_ANYWAY = {"_asdict", "_fields", "_make", "_replace", "_exit"}


class PrivateNames(Contract):
    """Checks three things that Python leaves to convention.

    A private module is imported only from within its folder. No private name is imported from a
    module. A private attribute is used only in a top-level package that defines it.
    """

    def check(self, graph, verbose):
        root = Path(importlib.util.find_spec("oarlock").origin).parent
        found = trespasses(root)
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line, bold=False)


def trespasses(root):
    """A line for each use of a private name in the package at `root`."""
    trees = {path: ast.parse(path.read_text()) for path in sorted(root.rglob("*.py"))}
    defined = {}
    for path, tree in trees.items():
        defined.setdefault(path.relative_to(root).parts[0], set()).update(defined_names(tree))
    found = []
    for path, tree in trees.items():
        parts = path.relative_to(root.parent).with_suffix("").parts
        own_names = defined[path.relative_to(root).parts[0]] | PUBLIC_ANYWAY
        for node in ast.walk(tree):
            names = [name for name in imported(node) if not may_import(parts, name, root)]
            # The purpose of `_compat` is to use what is private to JAX.
            is_checked = isinstance(node, ast.Attribute) and parts[1] != "_compat"
            if is_checked and is_private(node.attr) and node.attr not in own_names:
                names.append(ast.unparse(node))
            found += [f"{path.relative_to(root)}:{node.lineno} uses {name}" for name in names]
    return found


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def may_import(importer, name, root):
    parts = name.split(".")
    if parts[0] != root.name:
        return True
    for depth, part in enumerate(parts):
        if not is_private(part) or ".".join(parts[: depth + 1]) in SHARED:
            continue
        path = root.parent.joinpath(*parts[: depth + 1])
        is_module = path.is_dir() or path.with_suffix(".py").exists()
        if not is_module or tuple(parts[:depth]) != importer[:depth]:
            return False
    return True


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr
