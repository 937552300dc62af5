"""Recognise a spelt-out activation by its values on a grid, since each exporter spells it in other operators."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.tracing.graph import Signal
from longrein_policy.layers import Activation

_SPELT_OUT = ("swish", "mish", "gelu", "gelu_tanh", "softsign", "softplus", "elu")
_GRID = np.concatenate([-np.geomspace(1e4, 1e-3, 300), [0], np.geomspace(1e-3, 1e4, 300)])
_CURVES = {name: Activation(name)(_GRID) for name in _SPELT_OUT}
_MAX_LINKS, _MAX_SIZE = 16, 2**14


@dataclass(frozen=True, eq=False)
class _Link:
    """Holds a signal, and the function of one number that makes it from the link before it."""

    signal: Signal
    function: Callable[[Array], Array]


@dataclass(frozen=True)
class Curve:
    """Describes the result of an elementwise operation as one function of an earlier signal."""

    lineage: tuple[_Link, ...]  # It ends with that signal.
    function: Callable[[Array], Array]

    @property
    def origin(self) -> Signal:
        return self.lineage[-1].signal

    def as_activation(self) -> tuple[Activation, float] | None:
        """Find the activation and the factor that give this curve."""
        curve = self.function(_GRID)
        tolerance = 1e-6 * (1 + np.abs(_GRID).clip(max=np.abs(curve)))
        for name, known in _CURVES.items():
            factor = float(f"{curve[-1] / known[-1]:.6g}")
            if factor and (np.abs(curve / factor - known) <= tolerance).all():
                return Activation(name), factor
        return None

    def record(self, result: Signal) -> None:
        lineage = (*self.lineage[-_MAX_LINKS:], _Link(result.copy(), self.function))
        result.graph.lineages.setdefault(_key(result), lineage)


def curve_of(function: Callable[..., Any], operands: Sequence[Any]) -> Curve | None:
    """Describe an operation as a curve, if its operands are single numbers, and signals with a common origin."""
    signals = [x for x in operands if isinstance(x, Signal)]
    are_numbers = all(isinstance(x, Signal) or np.size(x) == 1 for x in operands)
    if not are_numbers or signals[0].size > _MAX_SIZE or len({x.shape for x in signals}) > 1:
        return None
    lineages = [x.graph.lineages.setdefault(_key(x), (_Link(x.copy(), np.asarray),)) for x in signals]
    common = [link for link in lineages[0] if all(link in lineage for lineage in lineages)]
    if not common:
        return None
    lineage, numbers = lineages[0][: lineages[0].index(common[-1]) + 1], [_number(x) for x in operands]
    if len(signals) == 1:
        return Curve(lineage, lambda grid: function(*(grid if c is None else c for c in numbers)))
    branches = []
    for links in lineages:
        values = _GRID
        for link in links[links.index(common[-1]) + 1 :]:
            values = link.function(values)
        branches.append(values)
    curve = function(*(branches.pop(0) if c is None else c for c in numbers))
    return Curve(lineage, lambda grid: curve if grid is _GRID else grid * np.nan)


def _number(x: Any) -> Any:
    return None if isinstance(x, Signal) else np.ravel(x)[0]


def _key(x: Signal) -> bytes:
    return hashlib.blake2b(x.elements.tobytes(), digest_size=16).digest()
