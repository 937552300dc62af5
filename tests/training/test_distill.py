"""`algo=distill`: a student learns what a teacher does."""

from dataclasses import replace

import numpy as np
import pytest

import longrein
from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_policy.file import to_bytes
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Dense
from longrein_policy.policy import Policy
from longrein_policy.probes import with_own_probes
from policies import random_policy
from toy_envs import Recall
from toy_images import TwoCameras
from trainers import advance, assert_same_state, restored, saved, trainer

DISTILL = "algo=distill distill.teacher=given num_envs=8 network.hidden=[16] distill.minibatch=64"


def linear(inputs, weight, head, **facts):
    return with_own_probes(Policy((inputs,), None, (Dense(weight, np.zeros(head.width)),), head, **facts))


def score(policy, env):
    return np.mean([run_episode(policy, env, seed, 99).total_reward for seed in range(20)])


@pytest.mark.usefixtures("optimized")
def test_a_student_with_a_camera_learns_from_a_teacher_who_is_told_the_state():
    teacher = linear(Input((1,), ("privileged_side",)), [[1]], BoxHead("clip", [-1], [1]))
    run = f"env=toy_images:TwoCameras network.actor_obs=a_left network.critic_obs=a_left steps=3000 {DISTILL}"
    student = advance(trainer(run, teacher=teacher)).policy()
    assert [group.name for group in student.inputs] == ["a_left"]
    assert score(student, TwoCameras()) > 2.7


@pytest.mark.usefixtures("optimized")
def test_a_recurrent_student_learns_discrete_actions_from_a_teacher_with_a_history():
    teacher = linear(Input((1,)), [[-1, 1]] * 4, ChoiceHead((2,)), history=4)
    run = f"env=toy_envs:Recall network.memory=gru lr=0.01 steps=6000 {DISTILL}"
    student = advance(trainer(run, teacher=teacher)).policy()
    assert score(student, Recall()) == score(teacher, Recall()) == 1


@pytest.mark.usefixtures("optimized")
def test_the_student_gives_the_teachers_actions_within_the_environments_own_bounds():
    head = BoxHead("tanh", [-0.1, 20], [0.1, 30], "float64")
    teacher = replace(linear(Input((2,)), np.zeros((2, 2)), head), layers=(Dense([[0, 0], [0.01, -0.02]], [-10, 20]),))
    student = advance(trainer(f"env=toy_envs:Awkward steps=8000 {DISTILL}", teacher=teacher)).policy()
    observations = [[1800.1, 950], [1800.1, 1050]]
    assert (abs(student.act(observations) - teacher.act(observations)) < [0.005, 0.25]).all()


@pytest.mark.parametrize("env", ["env=Pendulum-v1", "env=toy_mjx:Groups"])
def test_it_resumes_bit_for_bit_with_a_teacher_that_has_a_state(env, tmp_path):
    teacher = trainer(f"{env} num_envs=2 network.history=2 network.memory=lstm network.hidden=[4]").policy()
    run = f"{env} steps=120 distill.rollout=5 {DISTILL}"
    unbroken = advance(trainer(run, teacher=teacher), 40)
    resumed = advance(restored(trainer(run, teacher=teacher), saved(unbroken, tmp_path / "middle")))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (None, "needs distill.teacher=SOURCE"),
        (random_policy(), r"'distill.teacher' takes observation\[17\], and the environment gives observation\[3\]"),
        (random_policy((Input((3,)),)), "from 6 outputs"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, message):
    with pytest.raises(InputError, match=message):
        trainer("env=Pendulum-v1 algo=distill", teacher=teacher)


def test_a_group_of_the_right_width_does_not_stand_in_for_the_one_that_the_teacher_names():
    teacher = linear(Input((320,), ("scan",)), np.ones((320, 1)), BoxHead("clip", [-1], [1]))
    with pytest.raises(InputError, match=r"takes scan\[320\]"):
        trainer(f"env=toy_images:TwoCameras {DISTILL}", teacher=teacher)


def test_a_checkpoint_goes_on_without_the_teachers_file_and_ppo_goes_on_from_it(tmp_path):
    (tmp_path / "teacher").write_bytes(to_bytes(random_policy((Input((3,)),), head=BoxHead("tanh", [-2], [2]))))
    given = {"env": "Pendulum-v1", "algo": "distill", "num_envs": 2, "distill.teacher": tmp_path / "teacher"}
    with longrein.Trainer(given) as first:
        first.step()
        first.save(tmp_path / "ckpt")
        (tmp_path / "teacher").unlink()
        with longrein.Trainer({"env": "Pendulum-v1", "init_from": tmp_path / "ckpt"}) as ppo:
            np.testing.assert_allclose(ppo.policy().act([1, 0, 0]), first.policy().act([1, 0, 0]), atol=1e-6)
        with longrein.Trainer.load(tmp_path / "ckpt") as second:
            assert second.step()["actor_loss"] == first.step()["actor_loss"]
