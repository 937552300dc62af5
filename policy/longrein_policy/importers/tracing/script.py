"""Follow a TorchScript module's `forward` through its syntax tree. Nothing is compiled, imported or executed.

Only the statements and the functions that are named here are followed, and the action may depend on nothing else.
"""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.importers.readers.torch_files import Script
from longrein_policy.importers.readers.trees import Instance, fields_of, walk
from longrein_policy.importers.state_dicts import recurrent_layer
from longrein_policy.importers.tracing.signals import Budget, Signal, constant, flattened, opaque, signal, through
from longrein_policy.importers.tracing.torch_operators import FLOAT32, OPERATORS, VIEWS

_MAX_EXPRESSIONS = 50_000
_FUNCTIONAL = "__torch__.torch.nn.functional."
_CELLS = "__torch__.torch.nn.modules.rnn."
_Scope = dict[str, Any]


@dataclass(frozen=True)
class _Name:
    """Stands for a global name, such as torch.tanh."""

    dotted: str


@dataclass(frozen=True)
class _Method:
    module: Instance
    name: str


@dataclass(frozen=True)
class Unfollowed:
    """Stands for an unknown operator's result, and all that is made from it. The action must not depend on it."""

    operator: str

    def refusal(self) -> InputError:
        return InputError(f"its action depends on {self.operator[:80]}, which Longrein cannot express.")


class Program:
    """Holds a file's code, and the limits that all attempts to follow it share."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.arrays = [node for _, node in walk([script.module, script.constants]) if isinstance(node, np.ndarray)]
        self.budget = Budget(sum(array.size for array in self.arrays))
        self.expressions = 0
        self._files: dict[str, dict[str, Any]] = {}

    def definition(self, dotted: str) -> Any:
        """Find the class or function with this dotted name."""
        file, _, name = dotted.rpartition(".")
        if file not in self._files:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._files[file] = _by_name(ast.parse(self.script.code.get(file, b"")).body)
            except (SyntaxError, MemoryError):  # The parser's stack overflows with a MemoryError.
                raise ValueError(f"the code of {file[:100]} cannot be read") from None
        if name not in self._files[file]:
            raise InputError(f"its forward uses {dotted[:200]}, which Longrein cannot express.")
        return self._files[file][name]

    def method(self, module: Instance, name: str) -> ast.FunctionDef:
        body = self.definition(module.name).body
        if any(isinstance(line, ast.Assign) and "_hooks__" in getattr(line.targets[0], "id", "") for line in body):
            raise InputError("one of its modules has a forward hook, which Longrein cannot express.")
        return _by_name(body)[name]


def _by_name(body: list[ast.stmt]) -> dict[str, Any]:
    return {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


class Call:
    """Follows one call of `forward`, in evaluation mode."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._arguments: list[Signal] = []  # The arguments of `forward` after the observation.
        self._states: list[tuple[Any, Signal]] = []  # What each recurrent layer starts from, and its next state.
        self._kept: list[Signal] = []  # Next states that were stored where the next call starts from.
        self._read: list[Any] = []  # Constants whose values were used.
        self._overwritten: dict[int, Any] = {}  # By id, the steps of signals that were changed in place.

    def outputs(self, observation: Signal) -> list[Any]:
        """Return the results of `forward`, apart from its next hidden state."""
        module = self._program.script.module
        forward = self._program.method(module, "forward")
        extra = forward.args.args[2 : len(forward.args.args) - len(forward.args.defaults)]
        arguments = [self._argument(parameter.arg, parameter.annotation) for parameter in extra]
        result = self._call(forward, [module, observation, *arguments], {})
        self._program.budget.spend(result)
        outputs = list(flattened(result))
        self._check_unchanged(outputs)
        for first, following in self._states:
            is_argument = any(_is_same(first, argument) for argument in self._arguments)
            if not any(_is_same(following, x) for x in (outputs if is_argument else self._kept)):
                raise InputError("its forward does not keep the state of its recurrent layer, so it has no memory.")
            if sum(_is_same(first, other) for other in [*self._read, *(pair[0] for pair in self._states)]) > 1:
                raise InputError("it uses a recurrent layer's state elsewhere too, which Longrein cannot express.")
        return [x for x in outputs if not any(_is_same(x, following) for _, following in self._states)]

    def _argument(self, name: str, annotation: Any) -> Any:
        if isinstance(annotation, ast.Subscript) and isinstance(annotation.slice, ast.Tuple):
            return tuple(self._argument(name, part) for part in annotation.slice.elts)
        self._arguments.append(opaque(f"a second input, {name[:80]}", (1, 1, 1)))
        return self._arguments[-1]

    def _call(self, function: ast.FunctionDef, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        names = [parameter.arg for parameter in function.args.args]
        defaults = zip(names[::-1], function.args.defaults[::-1], strict=False)
        scope = {name: self._value(node, {}) for name, node in defaults}
        scope |= dict(zip(names, arguments, strict=False)) | keywords
        self._follow(function.body, scope)
        return scope.get("return")

    def _follow(self, body: list[ast.stmt], scope: _Scope) -> None:
        for line in body:
            self._count()
            match line:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value, scope), scope)
                case ast.Expr(value):
                    self._value(value, scope)
                case ast.Return(ast.expr() as value):
                    scope["return"] = self._value(value, scope)
                case ast.If(test, then, otherwise):
                    if not isinstance(condition := self._value(test, scope), bool):
                        raise InputError("its forward branches on a tensor, which Longrein cannot express.")
                    self._follow(then if condition else otherwise, scope)
                case ast.Pass():
                    pass
                case _:
                    raise _unknown_form(line)
            if "return" in scope:
                return

    def _assign(self, target: ast.expr, value: Any, scope: _Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(parts) if isinstance(value, list | tuple):
                for part, element in zip(parts, value, strict=True):
                    self._assign(part, element, scope)
            case ast.Tuple(parts) if isinstance(value, Unfollowed):
                for part in parts:
                    self._assign(part, value, scope)
            case ast.Attribute():
                self._store(self._value(target, scope), value)
            case _:
                raise _unknown_form(target)

    def _value(self, node: ast.expr, scope: _Scope) -> Any:
        self._count()
        match node:
            case ast.Constant(value) if value is None or isinstance(value, int | float | str):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(name):
                return scope[name] if name in scope else _Name(name)
            case ast.Tuple(parts) | ast.List(parts):
                values = [self._value(part, scope) for part in parts]
                self._count(sum(1 for _ in flattened(values)))  # Else a list could double on each line.
                return values
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Subscript(owner, index) if isinstance(container := self._value(owner, scope), list | tuple):
                return container[self._value(index, scope)]
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [_, value]):
                return self._value(value, scope)
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(function, parts, keywords):
                named = {str(keyword.arg): self._value(keyword.value, scope) for keyword in keywords}
                return self._apply(self._value(function, scope), [self._value(part, scope) for part in parts], named)
        raise _unknown_form(node)

    def _count(self, expressions: int = 1) -> None:
        self._program.expressions += expressions
        if self._program.expressions > _MAX_EXPRESSIONS:
            raise InputError(f"its forward has more than the limit of {_MAX_EXPRESSIONS:,} expressions.")

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _Name) and owner.dotted == "CONSTANTS":
            return self._program.script.constants[int(name[1:])]
        if isinstance(owner, _Name):
            return _Name(f"{owner.dotted}.{name}"[:1000])
        if not isinstance(owner, Instance):
            raise InputError(f"its forward reads the attribute {name[:80]} of a value, which Longrein cannot follow.")
        return False if name == "training" else fields_of(owner).get(name, _Method(owner, name))

    def _apply(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, _Method):
            module = function.module
            if module.name.startswith(_CELLS) and function.name == "forward__0":
                return self._scripted_cell(module, *arguments)
            return self._call(self._program.method(module, function.name), [module, *arguments], keywords)
        dotted: str = function.dotted
        name = dotted.rpartition(".")[2]
        if dotted == "getattr":
            return self._attribute(*arguments)
        if dotted in ("int", "ops.prim.NumToTensor") and isinstance(arguments[0], int):
            return arguments[0]
        if dotted in ("ops.prim.dtype", "ops.prim.device", "torch.device"):
            return FLOAT32 if name == "dtype" else None
        if dotted == "torch.copy_":
            return self._store(*arguments[:2])
        if dotted in ("torch.lstm", "torch.gru"):
            x, state, weights, has_biases, _, _, _, is_bidirectional, _ = arguments
            return self._cell(x, state, weights, has_biases, is_bidirectional)
        if dotted.startswith(_FUNCTIONAL) and name == "linear":  # Its code before torch 1.8 is hard to follow.
            return self._operator(name, arguments, keywords)
        if dotted.startswith("__torch__."):
            return self._call(self._program.definition(dotted), arguments, keywords)
        if not dotted.startswith("torch."):
            raise InputError(f"its forward uses {dotted[:80]}, which Longrein cannot express.")
        return self._operator(dotted.removeprefix("torch."), arguments, keywords)

    def _operator(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        is_in_place = name not in OPERATORS and name.endswith("_")
        operator = OPERATORS.get(name[:-1] if is_in_place else name)
        operands = list(flattened([arguments, list(keywords.values())]))
        self._program.budget.spend(operands)
        unfollowed = next((x for x in operands if isinstance(x, Unfollowed)), None)
        if operator is None or unfollowed:
            # Only a function of a tensor is sure to change nothing else: `append` and `mul_` do.
            is_pure = not is_in_place and "out" not in keywords
            if not (is_pure and (operator or isinstance(arguments[0], Signal | np.ndarray | Unfollowed))):
                raise (unfollowed or Unfollowed(name)).refusal()
            return unfollowed or Unfollowed(name)
        self._check_unchanged(operands)
        if name not in VIEWS:
            self._read += [x for x in operands if isinstance(x, np.ndarray)]
        result = operator(*arguments, **keywords)
        self._program.budget.spend(result)
        if is_in_place and not isinstance(arguments[0], Signal):
            raise InputError(f"it changes one of its buffers with {name}, which Longrein cannot express.")
        if is_in_place and result is not arguments[0]:
            self._overwritten[id(arguments[0].steps)] = arguments[0].steps
        return result

    def _check_unchanged(self, values: Sequence[Any]) -> None:
        if any(isinstance(x, Signal) and id(x.steps) in self._overwritten for x in values):
            raise InputError("it changes a tensor in place and uses it again, which Longrein cannot follow.")

    def _scripted_cell(self, module: Instance, x: Any, state: Any = None) -> list[Any]:
        """Follow torch's own LSTM or GRU module by its weights. Its code is mostly checks, and varies by version."""
        attributes = fields_of(module)
        names = attributes["_flat_weights_names"]
        if any("reverse" in name or "weight_hr" in name for name in names):
            raise InputError("its recurrent layer is bidirectional or has projections, which Longrein cannot express.")
        output, *states = self._cell(x, state, [attributes[name] for name in names], "bias_ih_l0" in names, False)
        return [output, states if len(states) > 1 else states[0]]

    def _cell(self, x: Any, state: Any, weights: list[Any], has_biases: bool, is_bidirectional: bool) -> list[Signal]:
        """Follow a recurrent layer to its output, its next hidden state, and for an LSTM its next cell state."""
        if isinstance(x, Unfollowed):
            raise x.refusal()
        if is_bidirectional:
            raise InputError("its recurrent layer is bidirectional, which Longrein cannot express.")
        self._program.budget.spend(weights)
        self._check_unchanged([x])
        count = 4 if has_biases else 2
        for start in range(0, len(weights), count):
            layer = recurrent_layer(*(constant(array, "recurrent layer") for array in weights[start : start + count]))
            x = through(layer, signal(x, "a recurrent layer"))
        firsts = list(flattened(state))
        if len(firsts) * layer.width != layer.state_size or any(first is None for first in firsts):
            raise InputError("its forward gives its recurrent layer no state, so it has no memory.")
        depth = len(weights) // count
        following = [opaque("the state of a recurrent layer", (depth, *x.shape[1:])) for _ in firsts]
        following[0] = x.then() if depth == 1 else following[0]
        self._count(len(self._states) * 10)  # Each state is compared with the others.
        self._states += zip(firsts, following, strict=True)
        return [x, *following]

    def _store(self, buffer: Any, value: Any) -> Any:
        def is_start(first: Any) -> bool:
            return isinstance(first, np.ndarray) and _is_same(buffer, first) and buffer.size == first.size

        if not any(is_start(first) and _is_same(value, following) for first, following in self._states):
            raise InputError(
                "it writes into a tensor that is not a recurrent layer's state, such as a buffer of past observations. "
                "Longrein cannot express that."
            )
        self._kept.append(value)
        return buffer


def _is_same(first: Any, second: Any) -> bool:
    """Tell whether two values are views of one tensor."""
    if isinstance(first, Signal) and isinstance(second, Signal):
        return first.steps is second.steps
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.may_share_memory(first, second)


def _unknown_form(node: ast.AST) -> InputError:
    return InputError(f"its forward has a form that Longrein cannot follow: {ast.unparse(node).splitlines()[0][:100]}")
