"""Which policies to evaluate in which environments. Everything is checked here, before any worker starts."""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np

from longrein_cluster.evaluation.conditions import Condition, applied, condition_text
from longrein_cluster.runs.sources import Source, load_source
from longrein_cluster.runtime.console import say
from longrein_policy.file import version_of
from longrein_policy.policy import Policy
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location
from longrein_training.envs.importable import check_importable_env
from longrein_training.envs.loading import CALLABLE, TIME_LIMIT, is_provided
from longrein_training.envs.sources import make_env
from longrein_training.envs.user_code import user_code
from longrein_training.rendering.recorder import can_record
from longrein_training.rendering.simulation import simulation_of
from longrein_training.rollout.play import check_fit

ENDLESS_LIMIT = 10_000  # Steps, where the environment declares no time limit.


@dataclass(frozen=True)
class EvalTarget:
    name: str
    policy: Policy  # With the arguments that the environment is made with.
    env: str
    max_steps: int
    can_record: bool
    setup: str  # Equal setups give equal episodes.
    skip_errors: bool = False
    condition: Condition = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} with {condition_text(self.condition)}" if self.condition else self.name


def load_targets(
    sources: Iterable[tuple[str, Location]],
    env_kwargs: Mapping[str, Any],
    max_steps: int | None,
    import_options: Mapping[str, Any],
    skip_errors: bool = False,
    conditions: Sequence[Condition] = ({},),
) -> list[EvalTarget]:
    policies: list[tuple[str, str, Policy]] = []
    for name, location in sources:
        source = load_source(location, applied(env_kwargs, conditions[0]), **import_options)
        if source.notes and not policies:  # Those of a run's other policies say the same.
            say("\n".join(source.notes))
        env_id = _allowed_env(source, location, import_options.get("env"))
        policies.append((name, env_id, source.policy))
    targets: list[EvalTarget] = []
    for condition in conditions:
        with ExitStack() as stack:
            made: dict[str, tuple[gymnasium.Env[Any, Any], str]] = {}
            for name, env_id, stored in policies:
                policy = replace(stored, env=env_id, env_kwargs=applied({**stored.env_kwargs, **env_kwargs}, condition))
                if (spec := json.dumps([env_id, policy.env_kwargs])) not in made:
                    check_importable_env(env_id)
                    env = make_env(env_id, policy.env_kwargs)
                    stack.callback(user_code("Closing the environment")(env.close))
                    made[spec] = env, _fingerprint(env_id, env)
                env, fingerprint = made[spec]
                check_fit(policy, env)
                declared = env.spec.max_episode_steps if env.spec else policy.env_kwargs.get(TIME_LIMIT)
                limit = int(max_steps or declared or ENDLESS_LIMIT)
                setup = hashlib.sha256(f"{version_of(policy)} {fingerprint} {limit}".encode()).hexdigest()[:16]
                targets.append(EvalTarget(name, policy, env_id, limit, can_record(env), setup, skip_errors, condition))
    return targets


def _allowed_env(source: Source, location: Location, asked: str | None) -> str:
    """A file from elsewhere must not choose which code runs."""
    env = asked or source.policy.env
    if not env:
        raise InputError(f"{location} does not say which environment it is for. Add --env ID.")
    if env.startswith(CALLABLE):
        raise InputError(
            f"{location} was trained on {env.partition(':')[2]}, which no other process can import. "
            "Put the environment in a module, and add --env MODULE:NAME."
        )
    if not (is_provided(env) or asked or source.from_run):
        raise InputError(
            f"{location} names the environment {env!r}, and making that runs the module {env.partition(':')[0]!r}. "
            "If you trust the module, give that name with --env."
        )
    return env


def _fingerprint(env_id: str, env: gymnasium.Env[Any, Any]) -> str:
    """Changes with the environment's source file and its MuJoCo model, so that an edit is never taken as done."""
    digest = hashlib.sha256(f"{gymnasium.__version__} {mujoco.__version__}".encode())
    for name in (
        env_id.partition(":")[0].removesuffix(".py").replace("/", ".").lstrip("."),
        type(env.unwrapped).__module__,
    ):
        if (file := getattr(sys.modules.get(name), "__file__", None)) and Path(file).is_file():
            digest.update(Path(file).read_bytes())
    if simulation := simulation_of(env):
        model = simulation.model
        mujoco.mj_saveModel(model, None, content := np.zeros(mujoco.mj_sizeModel(model), np.uint8))
        digest.update(content.tobytes())
    return digest.hexdigest()
