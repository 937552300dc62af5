"""Training in the test's own process, without Ray."""

import numpy as np

from longrein_policy.storage import Location
from longrein_training.checkpoint import Checkpoint
from longrein_training.envs.sources import env_source
from longrein_training.settings.resolve import dotted, resolve
from longrein_training.settings.schema import Settings
from longrein_training.settings.text import read_assignments


def settings(text):
    return resolve(dotted(read_assignments(text.split())))


def source_of(env, kwargs, count, cpus):
    return env_source(Settings(env=env, env_kwargs=kwargs, num_envs=count), cpus)


def trainer(text, cpus=1, start=None):
    from longrein_training.trainer import Trainer

    resolved = settings(text)
    return Trainer(resolved, resolved.seeds[0], cpus, start)


def advance(trainer, steps=None):
    while trainer.steps < (steps or trainer.settings.steps):
        trainer.step()
    return trainer


def saved(trainer, folder):
    folder.mkdir()
    trainer.save(folder)
    return Checkpoint.open(Location.parse(folder))


def assert_same_state(found, expected, but=()):
    """Two checkpoints hold the same bits, apart from the clock."""
    found, expected = found.arrays(), expected.arrays()
    assert set(found) == set(expected)
    for name in expected:
        if not name.startswith(("history/seconds", *but)):
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)
