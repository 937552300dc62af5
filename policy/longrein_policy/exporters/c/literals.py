"""Write numbers and text as C literals. No name, whatever it holds, can end its string or its comment."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError

MAX_NAME_BYTES = 1000  # C99 promises only 4,095 for a string.


def number(value: float) -> str:
    """Write a float constant with all of the value's digits."""
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    if np.isnan(rounded):
        return "NAN"
    if np.isinf(rounded):
        return "INFINITY" if rounded > 0 else "-INFINITY"
    return f"{float(value) if rounded else 0.0!r}f"


def array(name: str, values: Array) -> str:
    """Write the definition of a flat array. Each value has the fewest digits that give the same float32."""
    with np.errstate(over="ignore"):
        flat = np.ravel(values).astype(np.float32)
    words = [number(float(x)) if x in ("inf", "-inf", "nan") else f"{x}f" for x in flat.astype(str).tolist()]
    return _definition("float", name, words)


def integers(name: str, values: Array) -> str:
    return _definition("int32_t", name, values.astype(str).tolist())


def _definition(c_type: str, name: str, words: list[str]) -> str:
    rows = (", ".join(words[start : start + 8]) for start in range(0, len(words), 8))
    return f"static const {c_type} {name}[{len(words)}] = {{\n    " + ",\n    ".join(rows) + "\n};"


def string(text: str) -> str:
    """Write a string literal that is safe in a comment too: it has no raw quote, backslash, trigraph or star."""
    data = text.encode(errors="backslashreplace")
    if len(data) > MAX_NAME_BYTES:
        raise InputError(f"The name {text[:40]!r}... is longer than the limit of {MAX_NAME_BYTES:,} bytes for C.")
    escaped = "".join(chr(c) if 32 <= c < 127 and c not in b'"\\?*' else f"\\{c:03o}" for c in data)
    return f'"{escaped}"'


def identifier(text: str) -> str:
    """Join the text's ASCII words with underscores. The result may be empty or begin with a digit."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))


def block(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
