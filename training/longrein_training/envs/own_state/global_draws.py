"""Finds draws from `random` or `np.random` in an environment's code, which the first check may not reach."""

import dis
import random
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def may_draw(objects: Iterable[object]) -> bool:
    """Look through the methods of the classes among `objects`, and the functions of their module that they call."""
    functions = [one for kind in objects if isinstance(kind, type) for one in vars(kind).values()]
    seen: set[CodeType] = set()
    return any(_draws(one.__code__, one.__globals__, seen) for one in functions if isinstance(one, FunctionType))


def _draws(code: CodeType, names: dict[str, Any], seen: set[CodeType]) -> bool:
    if code in seen or code.co_name == "__init__":  # A constructor is seeded in any case.
        return False
    seen.add(code)
    value: object = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            value = names.get(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(instruction.argval)
        else:
            value = None
        if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState):
            return True
        if isinstance(value, FunctionType) and value.__globals__ is names and _draws(value.__code__, names, seen):
            return True
    return any(_draws(inner, names, seen) for inner in code.co_consts if isinstance(inner, CodeType))
