"""Take layers out of a torch state dict, and track what is left, so that no layer is dropped unnoticed."""

import re
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.layers import GRU, LSTM, Dense, Layer, LayerNorm

# The prefixes that torch.compile and DistributedDataParallel add.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")


def has_key(tree: Any, pattern: str) -> bool:
    return any(isinstance(key, str) and re.fullmatch(pattern, _WRAPPERS.sub("", key)) for key in fields_of(tree))


def recurrent_layer(weight_ih: Array, weight_hh: Array, bias_ih: Any = None, bias_hh: Any = None) -> GRU | LSTM:
    """Convert one layer of an nn.GRU or an nn.LSTM."""
    gates, width = weight_hh.shape
    bias_ih, bias_hh = (np.zeros(gates) if bias is None else bias for bias in (bias_ih, bias_hh))
    if gates == 3 * width:
        return GRU(weight_ih.T, weight_hh.T, bias_ih, bias_hh)
    return LSTM(weight_ih.T, weight_hh.T, bias_ih + bias_hh)


class StateDict:
    """Holds the arrays of a state dict that no layer has taken yet."""

    def __init__(self, tree: Any, job: Conversion) -> None:
        self._rest = {_WRAPPERS.sub("", str(key)): value for key, value in fields_of(tree).items()}
        self._job = job

    def __contains__(self, name: str) -> bool:
        return name in self._rest or f"{name}.weight" in self._rest

    def has_below(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._rest)

    def modules(self) -> list[str]:
        """List the top-level modules that have weights left, in the order in which they were saved."""
        return list(dict.fromkeys(name.partition(".")[0] for name in self._rest if ".weight" in name))

    def take(self, name: str) -> Array:
        if not isinstance(array := self._rest.pop(name, None), np.ndarray):
            raise self._job.refuse(f"it has no array {name}, so its network is not the tool's standard one.")
        return array

    def dense(self, name: str) -> Dense:
        weight = self.take(f"{name}.weight")
        if weight.ndim != 2:
            raise self._job.refuse(f"{name} is not a dense layer. Longrein cannot express it.")
        return Dense(weight.T, self.take(f"{name}.bias") if f"{name}.bias" in self else np.zeros(len(weight)))

    def layer_norm(self, name: str, epsilon: float) -> LayerNorm:
        return LayerNorm(self.take(f"{name}.weight"), self.take(f"{name}.bias"), epsilon)

    def positions(self, name: str, suffix: str = "") -> list[int]:
        """List, in rising order, each N for which there is an array called {name}.{N}.{suffix}weight."""
        matches = (re.fullmatch(rf"{re.escape(name)}\.(\d+)\.{suffix}weight", key) for key in self._rest)
        return sorted(int(match[1]) for match in matches if match)

    def sequential(
        self, name: str, activation: list[Layer], *, ends_activated: bool = False, norm_epsilon: float | None = None
    ) -> list[Layer]:
        """Take an nn.Sequential. A position without weights is the activation; a vector of weights is a layer norm."""
        layers: list[Layer] = []
        expected = 0
        for position in self.positions(name):
            gap = position - expected
            if gap > 1 or (gap and not layers):
                raise self._job.refuse(f"{name} has an unknown layer before position {position}.")
            if gap:
                layers += activation
            part = f"{name}.{position}"
            is_norm = norm_epsilon and np.ndim(self._rest[f"{part}.weight"]) == 1
            layers.append(self.layer_norm(part, norm_epsilon or 0) if is_norm else self.dense(part))
            expected = position + 1
        return layers + activation if layers and ends_activated else layers

    def recurrent(self, name: str) -> list[Layer]:
        """Take the layers of an nn.LSTM or nn.GRU. The list is empty if there is no such module."""
        layers: list[Layer] = []
        while f"{name}.weight_ih_l{len(layers)}" in self:
            parts = [f"{name}.{part}_l{len(layers)}" for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
            layers.append(recurrent_layer(*(self.take(part) for part in parts[: 4 if parts[2] in self else 2])))
        return layers

    def check_rest(self, unneeded: str) -> None:
        """Refuse any array that is left, unless its name starts with the pattern, as a critic's or the noise's does."""
        if rest := [name[:80] for name in self._rest if not re.match(unneeded, name)]:
            more = f" and {len(rest) - 4} more" if len(rest) > 4 else ""
            raise self._job.refuse(f"its actor has parts that Longrein cannot express: {', '.join(rest[:4])}{more}.")
