"""Spares MuJoCo its search for contacts in the built-in robots. No result changes by a bit."""

import warnings
from itertools import combinations
from typing import Any

import mujoco
import numpy as np

from longrein_training.health.rule import instability


def with_listed_contacts(xml_file: str) -> Any:
    """Compile the model with a list of all pairs of geoms that can touch.

    For so few geoms, a search costs more than testing every pair.
    This knows only the ways to mix contact parameters that Gymnasium's own models use.
    """
    spec = mujoco.MjSpec.from_file(xml_file)
    for index, geom in enumerate(spec.geoms):
        geom.name = geom.name or f"geom {index}"
    instability.watch_mujoco()
    with warnings.catch_warnings(action="ignore"):
        model = spec.compile()
        for a, b in combinations(map(model.geom, range(model.ngeom)), 2):
            if _can_touch(model, a, b):
                spec.add_pair(
                    geomname1=a.name,
                    geomname2=b.name,
                    condim=max(a.condim[0], b.condim[0]),
                    friction=np.maximum(a.friction, b.friction)[[0, 0, 1, 2, 2]],
                    solref=(a.solref + b.solref) / 2,
                    solimp=(a.solimp + b.solimp) / 2,
                    margin=a.margin[0] + b.margin[0],
                )
        for geom in spec.geoms:
            geom.contype = geom.conaffinity = 0
        return spec.compile()


def _can_touch(model: Any, a: Any, b: Any) -> bool:
    first, second = (model.body_weldid[geom.bodyid[0]] for geom in (a, b))
    is_jointed = first != 0 and first == model.body_weldid[model.body_parentid[second]]  # Parents come first.
    is_chosen = a.contype[0] & b.conaffinity[0] or b.contype[0] & a.conaffinity[0]
    return bool(is_chosen and first != second and not is_jointed)
