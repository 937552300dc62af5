"""Evaluating the trials and checkpoints of a run."""

import random
from pathlib import Path

import pytest

from evaluation.kit import CORRIDOR, by_hand, corridor_policy, fill
from longrein import InputError, evaluate
from longrein_training.envs.kinds import make_env
from report.made_run import add_trial, make_run

POLICIES = [corridor_policy(seed=seed) for seed in range(4)]


@pytest.fixture
def run(project):
    run = make_run("run")
    add_trial(run, 0, 0, 1, POLICIES[:2])
    add_trial(run, 1, 0, 2, POLICIES[2:])
    add_trial(run, 2, 0, None, [], state="pending")
    return run


@pytest.mark.parametrize(
    ("source", "each", "expected"),
    [
        ("run", None, {"run": 3}),
        ("run", "trial", {"c0-s0": 1, "c1-s0": 3}),
        ("run", "checkpoint", {"c0-s0@1000": 0, "c0-s0@2000": 1, "c1-s0@1000": 2, "c1-s0@2000": 3}),
        ("run/trials/c0-s0", "checkpoint", {"c0-s0@1000": 0, "c0-s0@2000": 1}),
    ],
)
def test_each_policy_gets_its_own_score_and_a_run_may_name_its_module(run, source, each, expected, here):
    result, returns = evaluate(source, "out", episodes=1, videos=0, each=each), {}
    for name, index in expected.items():
        random.seed(0)
        returns[name] = by_hand(POLICIES[index], make_env(CORRIDOR, {}), 0)[0]
    assert {score.name: score.return_mean for score in result.policies} == returns
    assert result.episodes == len(expected)


def test_a_torn_checkpoint_and_an_empty_trial_are_left_out_with_a_word(run, capsys):
    Path("run/checkpoints/c0-s0.0.0/checkpoint_000001/policy.safetensors").write_bytes(b"torn")
    assert len(fill("run", "out", episodes=1, each="checkpoint")) == 3
    said = capsys.readouterr().err
    assert "checkpoint_000001 is damaged" in said
    assert "Leaving out the trial c2-s0" in said


@pytest.mark.parametrize(
    ("source", "each", "message"),
    [
        ("own_envs.py", "trial", "is not a Longrein run"),
        ("run", "seed", "--each is trial or checkpoint"),
        ("run/trials/c2-s0", "trial", "no good checkpoint yet"),
    ],
)
def test_each_needs_a_run_with_checkpoints(run, source, each, message):
    with pytest.raises(InputError, match=message):
        evaluate(source, "out", each=each)
