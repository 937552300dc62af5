import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from commands import longrein
from launches_without_ray import working_in
from longrein import resume, train
from longrein_base.storage import Location
from longrein_experiments.runs.status import status
from longrein_policy.file import save_policy
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Activation
from longrein_policy.probes import with_own_probes
from policies import random_policy

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("squash", ["clip", "rescale", "tanh"])
def test_the_bare_reader_acts_as_longrein_does(tmp_path, squash):
    policy = random_policy(head=BoxHead(squash, np.array([0, -3, -np.inf]), np.array([10, 1, np.inf])))
    save_policy(policy, Location.parse(path := tmp_path / "policy.safetensors"))
    act = runpy.run_path(EXAMPLES / "bare_policy.py")["load"](path)
    for observation in np.random.default_rng(0).normal(0, 20, (8, *policy.inputs[0].shape)):
        np.testing.assert_allclose(act(observation), policy.act(observation), atol=1e-5)


def test_the_bare_reader_takes_elu_only_with_its_usual_alpha(tmp_path):
    base, load = random_policy(hidden=(8,)), runpy.run_path(EXAMPLES / "bare_policy.py")["load"]
    policies = {}
    for alpha in (1, 2):
        layers = base.layers[0], Activation("elu", alpha), base.layers[2]
        policies[alpha] = with_own_probes(replace(base, layers=layers))
        save_policy(policies[alpha], Location.parse(tmp_path / str(alpha)))
    observation = np.linspace(-2, 2, 17)
    np.testing.assert_allclose(load(tmp_path / "1")(observation), policies[1].act(observation), atol=1e-5)
    with pytest.raises(ValueError, match="needs longrein"):
        load(tmp_path / "2")


def test_the_bare_reader_refuses_what_it_would_get_wrong(tmp_path):
    save_policy(random_policy(memory="gru"), Location.parse(path := tmp_path / "policy.safetensors"))
    with pytest.raises(ValueError, match="needs longrein"):
        runpy.run_path(EXAMPLES / "bare_policy.py")["load"](path)


@pytest.mark.slow
def test_a_sweep_of_students_with_a_camera_resumes_without_its_teacher(tmp_path):
    teacher, run = tmp_path / "teacher", tmp_path / "run"
    policy = random_policy((Input((2,), ("privileged_ball",)),), head=BoxHead("clip", [-1, -1], [1, 1]))
    save_policy(policy, Location.parse(teacher))
    settings = {"algo": "distill", "distill.teacher": str(teacher), "sweep.params.lr": [1e-3, 2e-3], "steps": 1024}
    with working_in(EXAMPLES):
        train("follow.yaml", run, overrides=settings)
        teacher.unlink()
        resume(run, {"steps": 2048})
    assert [(trial.state, trial.steps) for trial in status(run).trials] == [("done", 2048)] * 2
    longrein("evaluate", run, "--episodes", "1", "--videos", "0", "--out", tmp_path / "eval", cwd=EXAMPLES)
    assert (tmp_path / "eval/episodes.parquet").is_file()
