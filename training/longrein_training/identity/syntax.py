"""Reduces Python source to its syntax, without comments, docstrings and formatting."""

import ast
import importlib.util
from contextlib import suppress
from functools import lru_cache


@lru_cache(maxsize=1024)
def parsed(source: bytes, package: str) -> tuple[bytes, list[str]]:
    """Give a module's syntax, written alike by every version of Python, and the modules that it may import."""
    imports: set[tuple[str, str]] = set()  # What is imported, and as what. Their order is formatting.

    def absolute(name: str) -> str:
        with suppress(ImportError):
            return importlib.util.resolve_name(name, package)
        return name

    def plain(node: object) -> object:
        if isinstance(node, list):
            return [item for item in map(plain, node) if item is not None]
        if not isinstance(node, ast.AST):
            return node
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), _, []):
                return None
            case ast.Import(names):
                imports.update((alias.name, alias.asname or "") for alias in names)
                return None
            case ast.ImportFrom(module, names, level):
                home = absolute("." * level + (module or ""))
                imports.update((f"{home}.{alias.name}", alias.asname or alias.name) for alias in names)
                return None
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                imports.add((absolute(name), ""))
            case ast.Constant(value):
                return ascii(value)
        fields = {name: plain(value) for name, value in ast.iter_fields(node)}
        return type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}

    try:
        syntax = plain(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):  # The task may never import it.
        return source, []
    return ascii((syntax, sorted(imports))).encode(), [name.removesuffix(".*") for name, _ in imports]
