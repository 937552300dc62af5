"""Cuts and joins the saved own states of tasks, when a resume shares the simulations out among other shards."""

import itertools
from base64 import b64decode
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from longrein_training.envs.own_state.plain_data import Json, as_text

# Takes one sequence from each earlier shard, with an item for each simulation, and gives those of the new shard.
Choose = Callable[[Sequence[Any]], Any]


def regrouped(earlier: Sequence[Json], fresh: Json, earlier_count: int, choose: Choose) -> Json:
    """Give a written value for a new shard: the first earlier shard's, with the simulations' own items chosen anew.

    An array, a list or a dict with the keys 0, 1 and so on has an item for each simulation if it was as long as an
    earlier shard, and is as long as the new shard in `fresh`, the value that its task sets up, if there is one.
    """
    first = earlier[0]
    if not all(isinstance(one, list) and len(one) == len(first) for one in earlier):
        return first
    is_as_long_as_a_shard = all(_length(one) == earlier_count for one in earlier)
    count = len(choose([np.arange(earlier_count)] * len(earlier))) if is_as_long_as_a_shard else None
    if is_as_long_as_a_shard and _length(fresh) in (None, count):
        match first:
            case ["new", number, "array", descr, _, order, _]:
                array = choose([_array(*one[3:]) for one in earlier])
                return ["new", number, "array", descr, array.shape, order, as_text(array.tobytes(order))]
            case ["new", number, "view", descr, shape, *place]:
                return ["new", number, "view", descr, [count, *shape[1:]], *place]
            case ["new", number, "list", None, _]:
                return ["new", number, "list", None, choose([_objects(one[4]) for one in earlier]).tolist()]
            case ["new", number, kind, factory, _, _]:
                values = choose([_objects(one[5])[np.argsort(one[4])] for one in earlier]).tolist()
                return ["new", number, kind, factory, list(range(len(values))), values]
    guides = fresh if isinstance(fresh, list) and len(fresh) == len(first) else [None] * len(first)
    return [regrouped(items, guide, earlier_count, choose) for *items, guide in zip(*earlier, guides, strict=True)]


def regrouped_entries(
    earlier: Sequence[list[Json]], fresh: Callable[[Json], Json], earlier_count: int, choose: Choose
) -> list[Json]:
    """Do as `regrouped` for the changed entries of a part, each [key, checksum, value]. `fresh` takes a key."""
    if all(_count([entry[0] for entry in entries]) == earlier_count for entries in earlier):
        chosen = choose([_objects(sorted(entries)) for entries in earlier])
        set_up = next(key for key in itertools.count() if fresh(key) is None)
        if set_up in (0, len(chosen)):
            return [[key, *entry[1:]] for key, entry in enumerate(chosen)]
    by_key = [{str(key): value for key, _, value in entries} for entries in earlier]
    return [
        [key, checksum, regrouped([one.get(str(key)) for one in by_key], fresh(key), earlier_count, choose)]
        for key, checksum, _ in earlier[0]
    ]


def _count(keys: list[Json]) -> int | None:
    """Count written keys if they are 0, 1 and so on, in any order."""
    return len(keys) if all(type(key) is int for key in keys) and sorted(keys) == list(range(len(keys))) else None


def _length(written: Json) -> int | None:
    match written:
        case ["new", _, "array" | "view", _, [length, *_], *_]:
            return int(length)
        case ["new", _, "list", _, items]:
            return len(items)
        case ["new", _, "dict" | "OrderedDict" | "Counter" | "defaultdict", _, keys, _]:
            return _count(keys)
    return None


def _array(descr: Json, shape: list[int], order: Any, text: str) -> Any:
    return np.frombuffer(b64decode(text), descr_to_dtype(descr)).reshape(shape, order=order)


def _objects(items: list[Json]) -> Any:
    return np.fromiter(items, object, len(items))
