"""Describes the nodes of the cluster that this process is connected to. Ray is imported only to ask it."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from longrein_base.errors import InputError
from longrein_base.storage import Location

_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-(Pro|Max|Ultra))?", re.IGNORECASE)  # Not NVIDIA's M40 or M60.


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    memory: float = math.inf
    resources: dict[str, float] = field(default_factory=dict)  # All that Ray knows of, custom ones too.

    def holds(self, cpus: float, gpus: float) -> bool:
        return self.cpus >= cpus and self.gpus >= gpus


def describe(cpus: float, gpus: float) -> str:
    return f"{cpus:g} core{'s' * (cpus > 1)}" + (f" and {gpus:g} GPU{'s' * (gpus > 1)}" if gpus else "")


def node_of(resources: dict[str, float]) -> Node:
    """Describe a node by its resources, without the GPU that Ray declares on Apple Silicon, which JAX cannot use."""
    is_apple = any(_APPLE_CHIP.fullmatch(name) for name in resources)
    memory = resources.get("memory", 0) + resources.get("object_store_memory", 0)
    return Node(resources.get("CPU", 0), 0 if is_apple else resources.get("GPU", 0), memory, resources)


def live_nodes() -> list[Node]:
    import ray

    return [node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def free_cpus() -> float:
    import ray

    return ray.available_resources().get("CPU", 0)


def check_shared(run: Location, record: str) -> None:
    """Refuse a local folder that some worker node cannot see. `record` is the name of a file in it."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def sees(path: str) -> bool:
        return Path(path).exists()

    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and "CPU" in node["Resources"]]
    if not run.is_local or not others:
        return
    probe, marker = ray.remote(num_cpus=0)(sees), (run.absolute() / record).path
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in others]
    answers = ray.get([probe.options(scheduling_strategy=strategy).remote(marker) for strategy in strategies])
    if not all(answers):
        node = others[answers.index(False)]
        raise InputError(
            f"The worker node {node['NodeManagerHostname']} cannot see {run.absolute()}. "
            "Give --out a folder that every node mounts, or s3://BUCKET/PATH."
        )
