"""Every input counts, whatever its unit or shape, and one that training never saw vary moves no action."""

from dataclasses import replace

import numpy as np
import pytest

from longrein_experiments.evaluation.episodes import run_episode
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Conv
from longrein_training.configure.trial import notes_on
from trainers import advance, trainer
from unusual_envs import Shown, stacked

QUICK = "num_envs=4 ppo.rollout=8 ppo.minibatch=32 ppo.epochs=1 network.hidden=16"
LEARN = "steps=12000 lr=3e-3 gamma=0.5"


def score(policy, env):
    """0 is the most, and a blind policy gets -5."""
    return np.mean([run_episode(policy, env, seed, 99).total_reward for seed in range(20)])


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_stack_of_float_vectors_is_no_image_and_is_learnt():
    policy = advance(trainer(f"env=unusual_envs:stacked {LEARN} steps=20000")).policy()
    assert policy.inputs[0].image is None
    assert score(policy, stacked()) > -1.5


@pytest.mark.parametrize(
    ("dtype", "conv", "is_image"),
    [("uint8", "", True), ("float32", "", False), ("float32", "network.conv=[[4,4,4]]", True)],
)
def test_floats_are_an_image_only_if_an_encoder_is_given(dtype, conv, is_image):
    running = trainer(f"env=unusual_envs:Camera env_kwargs.shape=[20,16] env_kwargs.dtype={dtype} {conv} {QUICK}")
    assert isinstance(running.policy().layers[0], Conv) == is_image
    assert any("set network.conv=" in note for note in notes_on(running.trial)) != is_image


@pytest.mark.parametrize(
    ("shape", "conv"), [([84, 84], ""), ([28, 28], ""), ([3, 37, 50], ""), ([17, 22], "network.conv=[[8,2,3],[8,1,2]]")]
)
def test_every_pixel_reaches_the_network(shape, conv):
    policy = trainer(f"env=unusual_envs:Camera env_kwargs.shape={str(shape).replace(' ', '')} {conv} {QUICK}").policy()
    rows, columns = shape[-2:]
    images = np.full((1 + rows + columns, *shape), 100, np.uint8)
    for row in range(rows):
        images[1 + row, ..., row, :] = 255
    for column in range(columns):
        images[1 + rows + column, ..., column] = 255
    plain, *changed = policy.step(images)[0]
    assert (np.abs(changed - plain) > 1e-8).all()


@pytest.mark.parametrize(
    "more", ["", "network.history=3", "algo=sac", pytest.param("engine=rllib", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("fixed", [0, 0.3])
def test_an_input_that_never_varied_moves_no_action(fixed, more):
    running = advance(trainer(f"env=unusual_envs:Shown env_kwargs.fixed={fixed} {QUICK} {more}"), 64)
    actions = running.policy().step(np.float32([[0.5, fixed], [0.5, fixed + 0.001], [0.5, 50], [-0.5, fixed]]))[0]
    running.close()
    np.testing.assert_allclose(actions[1:3], actions[[0, 0]], atol=1e-7)
    assert abs(actions[3] - actions[0]) > 1e-5


def test_an_input_that_is_zero_but_for_rounding_moves_no_action():
    policy = advance(trainer(f"env=unusual_envs:Shown env_kwargs.unit=6e-8 {QUICK}"), 64).policy()
    assert policy.act([0.5, 0.001]) == policy.act([0.5, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "other"), [(1e-6, 1e8), (1e-12, 1e-9)])
@pytest.mark.usefixtures("optimized")
def test_an_input_is_learnt_in_any_unit(unit, other):
    policy = advance(
        trainer(f"env=unusual_envs:Shown env_kwargs.unit={unit} env_kwargs.other_unit={other} {LEARN}")
    ).policy()
    assert score(policy, Shown(unit, other_unit=other)) > -0.7


@pytest.fixture(scope="module")
def blind():
    """A policy whose second input was always 0."""
    return advance(trainer("env=unusual_envs:Shown env_kwargs.fixed=0 steps=2000")).policy()


@pytest.mark.slow
@pytest.mark.parametrize(("std", "clip", "share"), [(None, 10, 1), (1e-4, 10, 1), (1e-4, 10, 0.3), (1e-6, None, 1)])
@pytest.mark.usefixtures("optimized")
def test_init_from_learns_from_an_input_that_was_constant_for_its_source(blind, std, clip, share):
    """Other tools, and stored policies, give such an input a tiny deviation and leave its weights random."""
    if std:
        first = replace(blind.layers[0], weight=blind.layers[0].weight[[0, 0]])
        normalizer = Normalizer(blind.normalizer.mean, [blind.normalizer.std[0], std], clip)
        blind = replace(blind, layers=(first, *blind.layers[1:]), normalizer=normalizer)
    running = trainer(f"env=unusual_envs:Shown env_kwargs.share={share} {LEARN}", init_policy=blind)
    shown = np.random.default_rng(0).uniform(-1, 1, (20, 2)) * [1, 1e-5] ** (np.arange(20)[:, None] % 2)
    np.testing.assert_allclose(running.policy().step(shown)[0], blind.step(shown)[0], atol=1e-6)
    policy = advance(running).policy()
    assert score(policy, Shown()) > -0.9
    assert policy.normalizer.std[0] == blind.normalizer.std[0]
