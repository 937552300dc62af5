"""Follow a TorchScript module's `forward` through its syntax tree. Nothing is compiled, imported or executed.

Only the statements and the functions that are named here are followed, and the action may depend on nothing else.
"""

import ast
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.importers.readers.torch_files import Script
from longrein_policy.importers.readers.trees import Instance, fields_of, walk
from longrein_policy.importers.tracing.buffers import Buffers, Place, Restart
from longrein_policy.importers.tracing.graph import Graph, Signal, Unknown, flattened
from longrein_policy.importers.tracing.programs import Followed
from longrein_policy.importers.tracing.signals import settled
from longrein_policy.importers.tracing.torch_operators import FLOAT32, OPERATORS, PLAIN, TYPES, VIEWS

_MAX_EXPRESSIONS, _MAX_ATTEMPTS = 50_000, 100
_MAX_WRITABLE = 2**16  # A constant that `forward` makes becomes a signal up to this size, since it may be written into.
_FUNCTIONAL = "__torch__.torch.nn.functional."
_CELLS = "__torch__.torch.nn.modules.rnn."
_GRADIENTS = "__torch__.torch.autograd.grad_mode."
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
class _Unsized:
    """Stands for an argument of `forward` whose shape is not known, unless its first use shows it."""

    position: int
    name: str


class Program:
    """Holds a file's code, and what all attempts to follow it share: their limits, and what they have learnt."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.arrays = [node for _, node in walk([script.module, script.constants]) if isinstance(node, np.ndarray)]
        self.shapes: dict[int, tuple[int, ...]] = {}  # Of arguments, by position.
        self.changes: dict[Place, Array] = {}
        self.expressions = 0
        self._attempts = count()
        self._files: dict[str, dict[str, Any]] = {}

    def follow(self, shapes: Sequence[tuple[int, ...]]) -> Followed:
        """Follow `forward`, whose first tensors have these shapes."""
        while next(self._attempts) < _MAX_ATTEMPTS:
            with suppress(Restart):
                return _Call(self, self.shapes | dict(enumerate(shapes))).follow()
        raise InputError(f"following its forward takes more than the limit of {_MAX_ATTEMPTS} attempts.")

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
        if name not in _by_name(body):
            raise InputError(f"its module {module.name[:200]} has no method {name[:80]}.")
        return _by_name(body)[name]

    def constant(self, module: Instance, name: str) -> Any:
        """Read a constant that a module's class declares."""
        lines = (line for line in self.definition(module.name).body if isinstance(line, ast.AnnAssign))
        values = {ast.unparse(line.target): line.value for line in lines}
        return ast.literal_eval(values[name] or "None")


def _by_name(body: list[ast.stmt]) -> dict[str, Any]:
    return {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


class _Call:
    """Follows one call of `forward`, in evaluation mode."""

    def __init__(self, program: Program, shapes: dict[int, tuple[int, ...]]) -> None:
        self._program, self._shapes = program, shapes
        self._graph = Graph(sum(array.size for array in program.arrays))
        self._buffers = Buffers(self._graph, program.changes)
        self._inputs: dict[str, Signal] = {}
        self._positions = count()

    def follow(self) -> Followed:
        module = self._program.script.module
        forward = self._program.method(module, "forward")
        required = forward.args.args[1 : max(2, len(forward.args.args) - len(forward.args.defaults))]
        arguments = [self._argument(parameter.arg, parameter.annotation) for parameter in required]
        if max(self._shapes) >= (tensors := next(self._positions)):
            raise InputError(f"it is given {len(self._shapes)} sizes, but its forward takes {tensors}.")
        outputs = dict(self._outputs(self._call(forward, [module, *arguments], {}), None, count()))
        return Followed(self._inputs, outputs, self._buffers.states(), self._buffers.not_zero())

    def _argument(self, name: str, annotation: Any) -> Any:
        kind = ast.unparse(annotation) if annotation else "Tensor"
        if kind.startswith("Tuple["):
            parts = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
            return [self._argument(f"{name}.{index}", part) for index, part in enumerate(parts)]
        if kind not in ("Tensor", "Optional[Tensor]"):
            raise InputError(f"its forward takes {name[:80]} as {kind[:80]}, and Longrein reads only tensors.")
        if (position := next(self._positions)) not in self._shapes:
            return _Unsized(position, name)
        self._inputs[name] = self._graph.add(None, None, self._shapes[position])
        return self._inputs[name].copy()  # `forward` may write into it.

    def _outputs(self, result: Any, name: str | None, numbers: Iterator[int]) -> Iterator[tuple[str, Any]]:
        """Name each result by its key in a dict, or else by a number."""
        self._count()
        if isinstance(result, dict):
            for key, part in result.items():
                yield from self._outputs(part, str(key), numbers)
        elif isinstance(result, list):
            for part in result:
                yield from self._outputs(part, None, numbers)
        else:
            yield name or f"output {next(numbers)}", result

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
                    condition = self._value(test, scope)
                    if not isinstance(condition, bool) and not (_raises(then) or _raises(otherwise)):
                        raise InputError("its forward branches on a tensor, which Longrein cannot express.")
                    # An assertion about a tensor is taken to hold.
                    holds = condition if isinstance(condition, bool) else not _raises(then)
                    self._follow(then if holds else otherwise, scope)
                case ast.For(target, ast.Call(ast.Name("range"), [rounds]), steps):
                    for index in range(self._value(rounds, scope)):
                        self._assign(target, index, scope)
                        self._follow(steps, scope)
                case ast.With([item], steps) if self._value(item.context_expr, scope) == _Name(_GRADIENTS):
                    self._follow(steps, scope)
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
            case ast.Tuple(parts) if isinstance(value, Unknown):
                for part in parts:
                    self._assign(part, value, scope)
            case ast.Attribute(owner, name):
                module = self._value(owner, scope)
                self._buffers.assign((module, name), fields_of(module).get(name), value)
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
            case ast.Dict(keys, parts) if all(keys):
                pairs = zip(keys, parts, strict=True)
                return {self._value(key, scope): self._value(part, scope) for key, part in pairs if key}
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, scope), name)
            case ast.Subscript(owner, index) if isinstance(
                container := self._value(owner, scope), list | tuple | dict | Unknown
            ):
                return container if isinstance(container, Unknown) else container[self._value(index, scope)]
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
            value = self._program.script.constants[int(name[1:])]
        elif isinstance(owner, _Name):
            return _Name(f"{owner.dotted}.{name}"[:1000])
        elif isinstance(owner, Instance):
            value = False if name == "training" else fields_of(owner).get(name, _Method(owner, name))
        else:
            raise InputError(f"its forward reads the attribute {name[:80]} of a value, which Longrein cannot follow.")
        if isinstance(value, np.ndarray):
            return self._buffers.read((owner, name), value)
        return tuple(value) if isinstance(value, list) else value  # As a tuple, a stored list cannot be changed.

    def _apply(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(function, _Method):
            module = function.module
            if module.name.startswith(_CELLS) and "weight_hh" in fields_of(module):
                self._learn_shapes(arguments[1:], (1, fields_of(module)["weight_hh"].shape[1]))
            elif module.name.startswith(_CELLS) and function.name == "forward__0":
                return self._scripted_rnn(module, *arguments)
            return self._call(self._program.method(module, function.name), [module, *arguments], keywords)
        dotted: str = function.dotted
        if dotted.startswith(_GRADIENTS):  # Making `no_grad`, and calling its methods.
            return _Name(_GRADIENTS)
        if dotted == f"{_FUNCTIONAL}linear":  # Its code before torch 1.8 is hard to follow.
            return self._operator("linear", arguments, keywords)
        if dotted.startswith("__torch__."):
            return self._call(self._program.definition(dotted), arguments, keywords)
        if dotted.startswith("torch."):
            return self._operator(dotted.removeprefix("torch."), arguments, keywords)
        return self._builtin(dotted, arguments)

    def _builtin(self, name: str, arguments: list[Any]) -> Any:
        match name, *arguments:
            case "getattr", owner, attribute:
                return self._attribute(owner, attribute)
            case ("int" | "float" | "bool", value):
                is_known = isinstance(value := settled(value), int | float | np.ndarray)
                kind = {"int": int, "float": float, "bool": bool}[name]
                return kind(np.asarray(value).item()) if is_known else Unknown(f"a tensor's value as {name}")
            case "ops.prim.NumToTensor", int() | float() as number:
                return np.asarray(number)
            case "ops.prim.dtype", x:
                return next((number for number, kind in TYPES.items() if kind == getattr(x, "dtype", None)), FLOAT32)
            case ("ops.prim.device" | "ops.prim.layout" | "print", *_):
                return None
            case "ops.prim.data", x:
                return x
            case "ops.prim.RaiseException", message, *_:
                raise ValueError(f"its forward raises {message}")
        raise InputError(f"its forward uses {name[:80]}, which Longrein cannot express.")

    def _operator(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        operands = list(flattened([arguments, list(keywords.values())]))
        self._graph.spend(operands)
        match name, *arguments:
            case ("__is__" | "__isnot__", first, second):
                return (first is second) == (name == "__is__")
            case "append", list() as values, value if not isinstance(value, list | dict):
                return values.append(value)
            case "_set_item", list() | dict(), _, value if not isinstance(value, list | dict):
                return arguments[0].__setitem__(*arguments[1:])
            case "linear", _Unsized() as x, np.ndarray() as weight, *_:
                self._learn_shapes([x], (1, weight.shape[-1]))
        if unsized := next((x for x in operands if isinstance(x, _Unsized)), None):
            raise InputError(
                f"it does not store the size of {unsized.name[:80]}. Give each input's with --input-sizes."
            )
        if name in PLAIN and not any(isinstance(x, Signal | np.ndarray | Unknown) for x in operands):
            result = PLAIN[name](*arguments)
            if isinstance(result, int) and abs(result) >= 2**63:
                raise OverflowError("a number has more than 64 bits")
            self._count(len(result) if isinstance(result, list | tuple | str) else 0)
            return result
        name = name.removeprefix("unsafe_")
        if not name.endswith("_") or name.endswith("__"):
            if "out" in keywords or (
                name not in OPERATORS and name not in PLAIN and arguments and isinstance(arguments[0], list | dict)
            ):
                raise Unknown(name).refusal()  # It may change its operand.
            return self._result(name, arguments, keywords, operands)
        target, result = arguments[0], self._result(name[:-1], arguments, keywords, operands)
        if isinstance(target, Unknown):  # It may be a view of any tensor.
            raise target.refusal()
        if name[:-1] not in VIEWS:
            self._buffers.write(target, settled(result))
        elif isinstance(target, Signal) and isinstance(result, Signal):
            target.elements = result.elements
        else:
            raise Unknown(name).refusal()
        return target

    def _result(self, name: str, arguments: list[Any], keywords: dict[str, Any], operands: list[Any]) -> Any:
        """Apply an operator. Unless it gives views, its results are new tensors, which may be written into."""
        unknown = next((x for x in operands if isinstance(x, Unknown)), None)
        if unknown or name not in OPERATORS:
            return unknown or Unknown(name)
        try:
            result = OPERATORS[name](*arguments, **keywords)
        except InputError as error:
            return Unknown(name, str(error))
        except (TypeError, AttributeError):
            return Unknown(f"{name} with such arguments")
        self._graph.spend(result)
        if name in VIEWS:
            return result

        def fresh(x: Any) -> Any:
            is_writable = isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size <= _MAX_WRITABLE
            return self._graph.lift(x) if is_writable else x if isinstance(x, Unknown) else x.copy()

        return list(map(fresh, result)) if isinstance(result, list) else fresh(result)

    def _learn_shapes(self, arguments: Any, shape: tuple[int, ...]) -> None:
        if unsized := [x for x in flattened(arguments) if isinstance(x, _Unsized)]:
            self._program.shapes |= {x.position: shape for x in unsized}
            raise Restart

    def _scripted_rnn(self, module: Instance, x: Any, state: Any = None) -> list[Any]:
        """Follow torch's own LSTM or GRU module by its weights. Its code is mostly checks, and varies by version."""
        attributes = fields_of(module)
        names = attributes["_flat_weights_names"]
        gates, width = attributes["weight_hh_l0"].shape
        depth, is_lstm = (
            sum(name.startswith("weight_ih") and "reverse" not in name for name in names),
            gates > 3 * width,
        )
        if isinstance(x, Unknown):
            return [x, [x, x] if is_lstm else x]
        is_batch_first = self._program.constant(module, "batch_first")
        self._learn_shapes([x], (1, 1, attributes["weight_ih_l0"].shape[1]))
        shape = (depth, width) if len(x.shape) == 2 else (depth, x.shape[0 if is_batch_first else 1], width)
        self._learn_shapes([state], shape)
        states = [np.zeros(shape, np.float32)] * (1 + is_lstm) if state is None else list(flattened(state))
        if is_unbatched := len(x.shape) == 2:
            x, *states = (self._operator("unsqueeze", [part, 1], {}) for part in (x, *states))
        details = ["bias_ih_l0" in names, depth, 0.0, False, False, is_batch_first and not is_unbatched]
        results = self._operator("lstm", [x, states, [attributes[name] for name in names], *details], {})
        results = [results] * (2 + is_lstm) if isinstance(results, Unknown) else results
        output, *states = (self._operator("squeeze", [part, 1], {}) if is_unbatched else part for part in results)
        return [output, states if is_lstm else states[0]]


def _raises(body: list[ast.stmt]) -> bool:
    return any(isinstance(line, ast.Expr) and ast.unparse(line).startswith("ops.prim.RaiseException(") for line in body)


def _unknown_form(node: ast.AST) -> InputError:
    return InputError(f"its forward has a form that Longrein cannot follow: {ast.unparse(node).splitlines()[0][:100]}")
