"""`longrein.train` and `longrein.resume`, which join a run to a Ray cluster."""

from collections.abc import Mapping
from typing import Any

from longrein_base.storage import Location
from longrein_cluster.tuning.cluster import RayCluster
from longrein_experiments.launching import experiment as experiments
from longrein_experiments.runs.opening import read_given
from longrein_experiments.runs.sources import Pathlike
from longrein_experiments.runs.status import RunStatus
from longrein_training.configure.keys import dotted


def train(
    experiment: Pathlike | Mapping[str, Any],
    out: Pathlike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> RunStatus:
    """Train from an experiment file or a dict of settings. On a run with the same settings, this resumes it."""
    return experiments.train(read_given(experiment, overrides), out, RayCluster(address))


def resume(run: Pathlike, changes: Mapping[str, Any] | None = None, *, address: str | None = None) -> RunStatus:
    """Go on with a run from its folder alone. `changes` are settings, such as {"steps": 2e6} to extend it."""
    return experiments.resume(Location.parse(run), dotted(changes or {}), RayCluster(address))
