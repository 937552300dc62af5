"""Places a trial of the RLlib engine: its own process, its env runners and its learners, over many nodes."""

import math
from typing import Any

from longrein_base.errors import InputError
from longrein_cluster.runtime.nodes import Node
from longrein_cluster.tuning.placement import Allocation, gpus_to_use
from longrein_experiments.console import say
from longrein_training.engines.rllib.options import passed_options
from longrein_training.settings.schema import Settings

_MOST_TO_A_CORE = 4  # Processes, where the settings ask for more of them than there are cores.


def allocate_rllib(
    settings: Settings, trials: int, live: list[Node], *, strict: bool, can_grow: bool = False
) -> Allocation:
    """Size the trials to the nodes. Without `strict`, as on a resume, too large a request is lowered, not refused."""
    options = passed_options(settings)
    cores = sum(node.cpus for node in live)
    live_gpus = sum(node.gpus for node in live)
    most_gpus = math.inf if can_grow and live_gpus else live_gpus
    gpus = gpus_to_use(settings.resources.gpus, most_gpus, "the cluster", strict=strict)
    learners = options.get("num_learners", int(gpus) if gpus > 1 else 0)
    if settings.resources.gpus == "auto":
        gpus = min(max(learners, 1), most_gpus)
    fitting = [n for n in range(1, int(cores // trials) - learners) if settings.num_envs % n == 0]
    runners = options.get("num_env_runners", max(fitting, default=0))
    if not strict and not can_grow and 1 + runners + learners > _MOST_TO_A_CORE * cores:
        runners, learners, gpus = max(fitting, default=0), 0, min(gpus, 1)
        say(f"This run asked for more processes than fit here, and goes on with {runners} env runners and one learner.")

    def bundles(each: float) -> list[dict[str, float]]:
        own = each if settings.resources.cpus == "auto" else settings.resources.cpus
        main = {"CPU": options.get("num_cpus_for_main_process", own), "GPU": 0 if learners else gpus}
        runner = {"CPU": options.get("num_cpus_per_env_runner", each)}
        learner = {
            "CPU": options.get("num_cpus_per_learner", each),
            "GPU": math.floor(1e4 * gpus / max(learners, 1)) / 1e4,
        }
        runner |= options.get("custom_resources_per_env_runner", {})
        learner |= options.get("custom_resources_per_learner", {})
        return [main, *[runner] * runners, *[learner] * learners]

    def needed(each: float) -> float:
        return sum(bundle["CPU"] for bundle in bundles(each))

    each = next((part for part in (1, 1 / 2, 1 / _MOST_TO_A_CORE) if can_grow or needed(part) <= cores), None)
    if each is None:
        raise InputError(
            f"A trial with {runners} env runners and {learners} remote learners needs {needed(1):g} cores, and the "
            f"cluster has {cores:g}. Lower 'rllib.num_env_runners' or 'rllib.num_cpus_per_env_runner'."
        )
    if each < 1:
        say(f"The trial's {1 + runners + learners} processes share the cluster's {cores:g} cores.")
    chosen = bundles(each)
    offers = [node.resources | {"CPU": node.cpus, "GPU": node.gpus} for node in live]
    for bundle in chosen:
        fits = any(all(offer.get(name, 0) >= amount for name, amount in bundle.items()) for offer in offers)
        if not fits and not can_grow:
            raise InputError(f"One of the trial's processes needs {bundle}, which no node of the cluster has.")
    changes: dict[str, Any] = {"resources.gpus": gpus, "rllib.num_env_runners": runners, "rllib.num_learners": learners}
    changes |= {"rllib.num_cpus_per_env_runner": chosen[1]["CPU"]} if runners else {}
    changes |= {"rllib.num_cpus_per_learner": chosen[-1]["CPU"]} if learners else {}
    at_once = int(min(cores // needed(each), live_gpus // gpus if gpus else math.inf))
    memory = max(node.memory for node in live)
    return Allocation(needed(each), gpus, at_once, memory, chosen, options.get("placement_strategy", "PACK"), changes)
