"""Import Flax parameter trees, as users of PureJaxRL, JaxMARL and gymnax keep them. Layers have no fixed names."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import did_you_mean
from longrein_policy.importers.actor import Actor, input_width
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.normalizers import moments_of
from longrein_policy.importers.ordering import natural_key
from longrein_policy.importers.readers.trees import fields_of, walk
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import GRU, LSTM, Dense, Layer, LayerNorm, Recurrent

TOOL = "Flax"
Modules = dict[str, dict[str, Array]]  # By path, such as ScannedRNN_0/GRUCell_0; then by name, such as ir/kernel.
_GATE = re.compile("[ih][rznifgo]")
_NOISE = re.compile(r"(?i)std|sigma|fc_scale|log_?var")


def recognises(tree: Any) -> bool:
    return any("kernel" in path[-2:] for path in _arrays(tree))


def convert(tree: Any, job: Conversion) -> Actor:
    arrays = _arrays(tree)
    modules, pick = _modules(arrays), _pick_seed(arrays, job)
    layers_by_name = {name: _layer(name, {key: x[pick] for key, x in parts.items()}) for name, parts in modules.items()}
    noises = [path for path in arrays if _NOISE.search("/".join(path[-2:])) and (*path[:-1], "mean") not in arrays]
    is_continuous = bool(noises)
    if given := job.take("layers"):
        names = [_find(name, layers_by_name, job) for name in given]
        left = [name for name, layer in layers_by_name.items() if name not in names and not isinstance(layer, Dense)]
        if left:
            job.warnings.append(f"These layers are left out, as --layers does not name them: {', '.join(left)[:200]}.")
    else:
        names = _guess_actor(layers_by_name, is_continuous, job)
    chain = [layer for name in names if (layer := layers_by_name[name])]

    settings = _settings(tree)
    default: tuple[str | None, str] = None, ""
    if settings.get("network_name") in ("Categorical-MLP", "Gaussian-MLP"):
        default = "relu", "as in gymnax-blines"
    elif any(isinstance(layer, Recurrent) for layer in chain):
        default = "relu", "as in PureJaxRL's recurrent network"
    elif any(isinstance(x, Dense) and len(x.bias) == 1 for name, x in layers_by_name.items() if name not in names):
        default = "tanh", "PureJaxRL's default for an actor and a critic"
    activation = job.activation(settings.get("activation"), *default, approximate_gelu=True)
    layers: list[Layer] = [chain[0]]
    for before, layer in pairwise(chain):
        if isinstance(layer, LayerNorm):
            job.assumptions.append("A layer norm comes before its activation, with Flax's default epsilon.")
        elif not isinstance(before, Recurrent) and input_width(layers):
            layers += activation
        layers.append(layer)

    head = None
    if is_continuous and not job.options.head:
        # A deviation that is a layer, not a free parameter, is SAC's habit, and SAC squashes.
        if any("kernel" in path for path in noises) and settings.get("network_name") != "Gaussian-MLP":
            raise job.refuse("it does not say whether the Gaussian's mean is squashed. Give --head tanh, clip or none.")
        head = "clip"
        job.assumptions.append("The action is the Gaussian's mean, without tanh, as in PPO. If not, give --head.")
    normalizer = None if job.options.normalizer else _normalizer(tree, pick, input_width(layers), is_continuous, job)
    return Actor(layers, head, normalizer=normalizer, env=settings.get("env_name"))


def _arrays(tree: Any) -> dict[tuple[str, ...], Array]:
    """Collect the arrays by path, without an optimiser's copies. Flat files join keys with a comma, slash or dot."""
    arrays = {}
    for keys, node in walk(tree):
        if isinstance(node, np.ndarray) and not any(key in ("opt_state", "optimizer") for key in keys):
            path = tuple(re.split("[,/.]", "/".join(keys)))
            arrays[path[:-1] if path[-1] in ("value", "raw_value") else path] = node  # NNX wraps each array.
    return arrays


def _modules(arrays: dict[tuple[str, ...], Array]) -> Modules:
    modules: Modules = {}
    for path in sorted(arrays, key=lambda path: natural_key("/".join(path))):
        if path and path[-1] in ("kernel", "bias", "scale", "embedding"):
            cut = -2 if len(path) > 2 and _GATE.fullmatch(path[-2]) else -1
            name = "/".join(key for key in path[:cut] if key != "params")
            modules.setdefault(name, {})["/".join(path[cut:])] = arrays[path]
    while modules and len({name.partition("/")[0] for name in modules}) == 1 and all("/" in name for name in modules):
        modules = {name.partition("/")[2]: parts for name, parts in modules.items()}
    return modules


def _pick_seed(arrays: dict[tuple[str, ...], Array], job: Conversion) -> tuple[int, ...]:
    """Return the index of the network that the user picks, where training under `vmap` has stacked several."""
    shapes = {array.shape[:-1] for path, array in arrays.items() if path[-1:] == ("bias",)}
    if len(shapes) != 1 or not (stack := shapes.pop()) or not 0 < np.prod(stack) < 100_000:
        return ()
    indices = list(np.ndindex(stack))
    return indices[job.choose({f"seed {list(index)}": "" for index in indices})]


def _layer(name: str, parts: dict[str, Array]) -> Layer | None:
    """Convert a module to a layer. Return None if Longrein cannot express it."""

    def gates(side: str, names: str, part: str) -> Array:
        blank = np.zeros(parts[f"h{names[0]}/kernel"].shape[-1])  # Flax gives only some of the gates a bias.
        return np.concatenate([parts.get(f"{side}{gate}/{part}", blank) for gate in names], -1)

    if parts.keys() <= {"kernel", "bias"} and np.ndim(parts.get("kernel", 0)) == 2:
        return Dense(parts["kernel"], parts.get("bias", np.zeros(parts["kernel"].shape[1])))
    if parts.keys() == {"scale", "bias"} and re.search(r"(?i)layer_?norm|\bln", name):
        return LayerNorm(parts["scale"], parts["bias"], 1e-6)
    if "hr/kernel" in parts:
        return GRU(*(gates(side, "rzn", part) for part in ("kernel", "bias") for side in "ih"))
    if "hg/kernel" in parts:
        return LSTM(gates("i", "ifgo", "kernel"), gates("h", "ifgo", "kernel"), gates("h", "ifgo", "bias"))
    return None


def _find(wanted: str, layers: dict[str, Layer | None], job: Conversion) -> str:
    short = "/".join(key for key in re.split("[/.]", wanted) if key != "params")
    matches = [short] if short in layers else [name for name in layers if f"/{short}/" in f"/{name}/"]
    matches = matches or [name for name in layers if short.endswith(f"/{name}")]
    if len(matches) != 1:
        problem = f"{wanted} could mean several layers." if matches else f"it has no layer {wanted}."
        raise job.refuse(f"{problem}{did_you_mean(wanted, layers)} It has:\n{_listing(layers)}")
    if layers[matches[0]] is None:
        raise job.refuse(f"{wanted} is a kind of layer that Longrein cannot express.")
    return matches[0]


def _guess_actor(layers: dict[str, Layer | None], is_continuous: bool, job: Conversion) -> list[str]:
    """Name the actor's layers, if the tree has one of the designs that these libraries publish."""
    own = {
        name: layer
        for name, layer in layers.items()
        if not re.search(r"(?i)critic|value|target|\bvf", name.replace("ActorCritic", ""))
    }
    sizes = {name: x.weight.shape for name, x in own.items() if isinstance(x, Dense) and not _NOISE.search(name)}
    cells = [name for name, layer in own.items() if isinstance(layer, Recurrent)]
    names, half = list(sizes), len(sizes) // 2

    def widths(part: list[str]) -> list[int]:
        """List the sizes from input to output. The list is empty if the layers do not follow one another."""
        fits = part and all(sizes[first][1] == sizes[second][0] for first, second in pairwise(part))
        return [sizes[part[0]][0], *(sizes[name][1] for name in part)] if fits else []

    actor: list[str] = []
    is_numbered = len({re.sub(r"\d+$", "", name) for name in names[:-1]}) <= 1
    if is_numbered and all(isinstance(layer, (Dense, *Recurrent)) for layer in own.values()):
        first, second = widths(names[:half]), widths(names[half:])
        if cells:
            has_critic = len(names) == 5 and widths(names[3:])[-1:] == [1] and sizes[names[3]][0] == sizes[names[1]][0]
            if len(cells) == 1 and (has_critic or (len(names) in (2, 3) and widths(names[1:]))):
                actor = [names[0], cells[0], *names[1:3]]
        elif len(first) > 2 and first[:-1] == second[:-1] and 1 in (first[-1], second[-1]):
            actor = names[:half] if second[-1] == 1 else names[half:]
        elif (whole := widths(names)) and (whole[-1] > 1 or (is_continuous and whole[0] not in whole[1:-1])):
            actor = names
    if not actor:
        raise job.refuse(f"name the actor's layers in order with --layers A,B,C. It has:\n{_listing(layers)}")
    job.assumptions.append(f"The actor is {','.join(actor)}. If not, give --layers.")
    return actor


def _listing(layers: dict[str, Layer | None]) -> str:
    def about(layer: Layer | None) -> str:
        if isinstance(layer, Dense):
            return "dense {} -> {}".format(*layer.weight.shape)
        return layer.kind if layer else "cannot be expressed"

    return "\n".join(f"  {name[:100]}: {about(layer)}" for name, layer in list(layers.items())[:60])


def _settings(tree: Any) -> dict[str, str]:
    """Collect the text settings that were saved with the parameters, such as PureJaxRL's ACTIVATION and ENV_NAME."""
    items = (item for _, node in walk(tree) for item in fields_of(node).items())
    return {key.lower(): value for key, value in items if isinstance(key, str) and isinstance(value, str)}


def _normalizer(
    tree: Any, pick: tuple[int, ...], width: int, is_continuous: bool, job: Conversion
) -> Normalizer | None:
    """Find the statistics of PureJaxRL's observation wrapper, which are there if the whole runner state was saved."""
    found = []
    for path, node in walk(tree):
        mean = fields_of(node).get("mean")
        fits = isinstance(mean, np.ndarray) and mean.shape[len(pick) :][-1:] == (width,)
        is_of_observations = "return_val" not in fields_of(node) and "batch_stats" not in path
        if fits and is_of_observations and (moments := moments_of(node)):
            found.append((path, moments))
    if len(found) > 1:
        raise job.refuse("it holds several sets of statistics. Give the observations' with --normalizer FILE, or none.")
    if found:
        job.assumptions.append(f"{'/'.join(found[0][0])[:100]} holds the observation statistics. See --normalizer.")
        mean, std = (array[pick].reshape(-1, width)[0] for array in found[0][1])  # Each environment has a copy.
        return Normalizer(mean, std)
    if is_continuous:
        job.require_normalizer("PureJaxRL's continuous PPO normalises observations, and this file has no statistics")
    else:
        job.assumptions.append("Observations are not normalised. If they are, give --normalizer.")
    return None
