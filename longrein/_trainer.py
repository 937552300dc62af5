"""Training in the user's own process."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

from longrein_base.errors import InputError, LongreinError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.opening import TRAINER, open_settings, read_given
from longrein_experiments.runs.sources import Pathlike
from longrein_experiments.runs.stored_settings import check_importable, checkpoint_at, stored_settings
from longrein_experiments.signals import ctrl_c_deferred
from longrein_policy.policy import Policy
from longrein_training import process
from longrein_training.configure.changes import check_changeable
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import validate
from longrein_training.configure.trial import describe_init_from
from longrein_training.engines import ENGINES
from longrein_training.envs.guarded import replay
from longrein_training.envs.interface import EnvMaker, EnvRequest
from longrein_training.envs.kinds import make_env
from longrein_training.envs.loading import CALLABLE, Env, name_of
from longrein_training.health.rule import DivergedEpisode
from longrein_training.migrations import Flat
from longrein_training.settings.schema import MAX_AUTO_CPUS, Settings
from longrein_training.trainer import Training


class Trainer:
    """One trial in this process, with no Ray. The loop is yours, and prints and breakpoints work.

    with longrein.Trainer({"env": MyEnv, "steps": 1e5}, seed=0) as trainer:
        while not trainer.done:
            row = trainer.step()
        trainer.save("ckpt")
    """

    _closed = _told_of_end = False

    def __init__(
        self,
        experiment: Pathlike | Mapping[str, Any],
        seed: int | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """Open a trial from a dict of settings or an experiment file. `env` may also be a class or a function."""
        env = {**(experiment if isinstance(experiment, Mapping) else {}), **(overrides or {})}.get("env")
        maker = env if callable(env) else None
        given = read_given(
            _with_env_named(experiment) if isinstance(experiment, Mapping) else experiment,
            _with_env_named(overrides or {}),
        )
        if seed is not None:
            given |= dotted({"seeds": [seed]})
        settings, sources = open_settings(given, TRAINER, _has_gpu, maker=maker)
        self._open(settings, sources, maker)
        if settings.init_from:
            say(describe_init_from(self._trainer.trial))

    @classmethod
    def load(
        cls, source: Pathlike, changes: Mapping[str, Any] | None = None, *, env: str | EnvMaker | None = None
    ) -> Self:
        """Go on from a checkpoint, or from the newest one of a trial or of a run's best trial. It is only read.

        `changes` are settings, as for a resume. `env` gives the environment again, or one that stands in for it.
        """
        checkpoint, given = checkpoint_at(Location.parse(source)), _without_env(changes or {})
        env = env or (changes or {}).get("env")
        stored, sources, is_in_run = stored_settings(checkpoint, given)
        if env is None:
            check_importable(stored.env, "env=", is_in_run)
        if isinstance(stored.domain_randomization, str) and "domain_randomization" not in given:
            check_importable(stored.domain_randomization, "changes={'domain_randomization': ...}", is_in_run)
        settings = validate(flat_settings(stored) | given)
        check_changeable(stored, settings)
        if settings.seeds != stored.seeds:
            raise InputError(f"The checkpoint has the seed {stored.seeds[0]}, which cannot change.")
        if isinstance(env, str) or (env is not None and stored.env.startswith(CALLABLE)):
            settings = settings.model_copy(update={"env": name_of(env)})
        self = cls.__new__(cls)
        self._open(settings, sources, env if callable(env) else None)
        try:
            self._trainer.restore(checkpoint)
        except BaseException:
            self.close()
            raise
        self._columns = self._trainer.history.names
        return self

    @property
    def steps(self) -> int:
        """Count the environment steps so far."""
        return self._trainer.steps

    @property
    def done(self) -> bool:
        """Tell whether the setting `steps` has been reached."""
        return self._trainer.done

    @property
    def first_diverged(self) -> DivergedEpisode | None:
        """Give the first episode that diverged, with its `cause`, `length`, `actions`, and `seed` or `state`."""
        return self._trainer.engine.divergences.first

    def replay_diverged(self) -> Iterator[tuple[Env, Any]]:
        """Replay `first_diverged` in a new environment. Yield that and its observation at the start and each step."""
        if not (episode := self.first_diverged):
            raise InputError("No episode of this trial has diverged.")
        settings = self._trainer.trial.settings
        with make_env(settings.env, settings.env_kwargs, maker=self._maker, physics=settings.asked_physics) as env:
            yield from replay(env, episode)

    def step(self) -> dict[str, float]:
        """Collect one rollout and learn from it. Give `steps` and the iteration's metrics."""
        self._check_open()
        if self.done and self._trainer.settings.lr_schedule == "linear" and not self._told_of_end:
            self._told_of_end = True
            say("Warning: the learning rate has fallen to 0. To learn on, use Trainer.load(..., {'steps': MORE}).")
        with ctrl_c_deferred():  # Within an iteration, the state is not whole.
            row = self._trainer.step()
        self._columns |= row.keys()
        return row | dict.fromkeys(sorted(self._columns - row.keys()), math.nan)

    def policy(self) -> Policy:
        """Give the deterministic policy as it is now."""
        return self._trainer.policy()

    def save(self, path: Pathlike) -> None:
        """Write a checkpoint to a new folder or over an earlier one."""
        self._check_open()
        with ctrl_c_deferred():
            self._trainer.snapshot().replace(Location.parse(path))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._trainer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, settings: Settings, sources: Mapping[str, Policy], maker: EnvMaker | None) -> None:
        if in_one_process := ENGINES[settings.engine].in_one_process:
            settings = validate({**flat_settings(settings), **in_one_process})
        asked_cpus = settings.resources.cpus
        cpus = min(process.usable_cpus(), MAX_AUTO_CPUS if asked_cpus == "auto" else asked_cpus)
        request = EnvRequest(settings, cpus, maker, subprocesses=asked_cpus != "auto")
        self._columns: set[str] = set()
        self._maker = maker
        with process.paused_gc(), process.global_generators_kept():
            self._trainer = Training(request, sources, say)
        self._trainer.describe(0 if settings.resources.gpus == "auto" else settings.resources.gpus)

    def _check_open(self) -> None:
        if self._closed:
            raise LongreinError("This Trainer is closed.")


def _has_gpu(settings: Settings) -> bool:
    process.prepare_jax(settings.learner_threads)
    return process.jax_has_gpu()


def _with_env_named(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace a class or function under `env` by the name that stands for it in stored settings."""
    return {key: name_of(value) if key == "env" and value is not None else value for key, value in settings.items()}


def _without_env(settings: Mapping[str, Any]) -> Flat:
    return dotted({key: value for key, value in settings.items() if key != "env"})
