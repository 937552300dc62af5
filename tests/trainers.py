"""Training in the test's own process, without Ray."""

import numpy as np

from longrein_base.storage import Location
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import dotted
from longrein_training.configure.resolve import resolve, validate
from longrein_training.configure.text import read_assignments
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.obs.view import Observations
from longrein_training.rollout.episodes import EpisodeLog
from longrein_training.trainer import Training


def settings(text):
    return resolve(dotted(read_assignments(text.split())))


def source_of(env, kwargs, count, cpus):
    return prepare_env(EnvRequest(validate({"env": env, "env_kwargs": kwargs, "num_envs": count}), cpus))


def envs_of(running):
    return running.engine.sampler.workers.shards[0].envs


class Stepped:
    """Environments that a test steps by hand, with the log of their episodes."""

    def __init__(self, envs):
        self.envs, self.obs = envs, envs.reset()
        self.episodes = EpisodeLog(len(self.obs))

    def step(self, actions):
        step = self.envs.step(actions)
        diverged = np.isin(np.arange(len(actions)), list(step.diverged))
        self.episodes.record(step.reward[None], step.done[None], diverged[None], step.success[None], [step.diverged])
        self.obs = step.obs
        return step


def stored_obs(running, rows):
    """Rows as the trial's networks would be given them now."""
    return Observations(np.array(rows, np.float32), running.engine.collector.normalizer.stats)


def trainer(text, cpus=1, init_policy=None, teacher=None):
    """Its `told` holds what the user would have been told."""
    told, sources = [], {"init_from": init_policy, "distill.teacher": teacher}
    sources = {key: policy for key, policy in sources.items() if policy}
    made = Training(EnvRequest(settings(text) if isinstance(text, str) else text, cpus), sources, told.append)
    made.told = told
    return made


def advance(trainer, steps=None):
    while trainer.steps < (steps or trainer.settings.steps):
        trainer.step()
    return trainer


def restored(trainer, checkpoint):
    """With every environment in mid-episode."""
    trainer.restore(checkpoint)
    assert trainer.told == []
    return trainer


def saved(trainer, folder):
    folder.mkdir()
    trainer.snapshot().write(folder)
    return opened(folder)


def opened(folder):
    return Checkpoint.open(Location.parse(folder))


def assert_same_state(found, expected, but=()):
    """Two checkpoints hold the same bits, apart from the clock."""
    found, expected = found.arrays(), expected.arrays()
    assert set(found) == set(expected)
    for name in expected:
        if not name.startswith(("history/seconds", *but)):
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)
