"""Exact resume, without Ray. tests/cluster does it with real processes and signals."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.file import read_policy
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Dense, all_layers
from longrein_policy.probes import with_own_probes
from longrein_training import checkpoint as checkpoints
from longrein_training.checkpoint import Checkpoint, DamagedCheckpointError, Snapshot
from longrein_training.history import is_row_due
from policies import branched_layers, random_policy
from trainers import advance, assert_same_state, restored, saved, stored_obs, trainer

TESTS = Path(__file__).parents[1]
FINISH_ELSEWHERE = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from pathlib import Path
from trainers import *
folder, running = Path(sys.argv[2]), trainer(sys.argv[1], cpus=1)
restored(running, opened(folder / "half"))
saved(advance(running), folder / "resumed")
"""


@pytest.mark.parametrize(
    ("text", "half"),
    [
        ("env=Ant-v5 env_kwargs.max_episode_steps=40 num_envs=32 ppo.rollout=16 ppo.epochs=2 steps=2048", 1024),
        ("env=CartPole-v1 network.memory=gru num_envs=4 ppo.rollout=16 ppo.minibatch=32 steps=256", 128),
        (
            "env=Pendulum-v1 algo=sac num_envs=5 sac.rollout=5 sac.buffer=500 sac.warmup=600 steps=1100",
            750,
        ),
        (
            "env=Hopper-v5 algo=sac sac.hold_noise=9 sac.n_step=4 sac.rollout=2 sac.warmup=200 steps=640",
            320,
        ),
        (
            "env=longrein.robots:Go1Walk optimizer=soap network.symmetric=true network.hidden=256 num_envs=8 "
            "ppo.rollout=16 ppo.minibatch=32 ppo.epochs=5 steps=512",
            256,
        ),
    ],
    ids=["ppo-mujoco", "ppo-memory-replayed", "sac", "sac-distributional", "ppo-soap-symmetric"],
)
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_new_process_on_one_core_ends_with_the_bits_of_an_unbroken_run(tmp_path, text, half):
    unbroken = advance(trainer(text, cpus=2), half)
    saved(unbroken, tmp_path / "half")
    command = [sys.executable, "-c", FINISH_ELSEWHERE, text, tmp_path]
    path = os.pathsep.join([str(TESTS), *sys.path])
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}) as elsewhere:
        expected = saved(advance(unbroken), tmp_path / "unbroken")
    assert elsewhere.returncode == 0
    assert_same_state(Checkpoint.open(Location.parse(tmp_path / "resumed")), expected)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    text = "env=Pendulum-v1 env_kwargs.g=5 network.hidden=48,24 network.activation=elu num_envs=10 ppo.rollout=50"
    running = advance(trainer(f"{text} ppo.epochs=1 lr=1e-3 steps=10000"), 5000)
    return running, saved(running, tmp_path_factory.mktemp("run") / "half")


def resumed(halfway, **changes):
    running, checkpoint = halfway
    running = restored(trainer(running.settings.model_copy(update=changes)), checkpoint)
    running.step()
    return running


def test_the_rate_schedule_goes_on_where_it_stopped(halfway):
    assert resumed(halfway).history.rows[-1]["lr"] == pytest.approx(5e-4)
    assert resumed(halfway, steps=20_000).history.rows[-1]["lr"] == pytest.approx(7.5e-4)


def test_a_changed_rate_is_applied(halfway):
    name = "learner/carry/actor/params/layers_0/kernel"
    before = halfway[1].arrays()[name]
    assert (resumed(halfway, lr=0).snapshot().arrays[name] == before).all()
    assert (resumed(halfway).snapshot().arrays[name] != before).any()


def test_the_policy_file_alone_gives_the_trainers_actions_and_environment(halfway):
    running, checkpoint = halfway
    running.restore(checkpoint)
    policy, engine = read_policy(checkpoint.policy), running.engine
    assert (policy.env, policy.env_kwargs, policy.control_period) == ("Pendulum-v1", {"g": 5}, 0.05)
    assert [getattr(layer, "function", None) or layer.bias.size for layer in policy.layers] == [48, "elu", 24, "elu", 1]
    raw = np.random.default_rng(0).normal(0, 3, (32, 3))
    expected = 2 * engine.algorithm.actor(engine.state.actor.params, stored_obs(running, raw)).clip(-1, 1)
    np.testing.assert_allclose(policy.act(raw), expected, atol=1e-5)
    np.testing.assert_allclose([policy.act(row) for row in raw], expected, atol=1e-5)


def test_a_checkpoint_holds_no_pickle_device_or_path(halfway):
    folder = Path(halfway[1].location.path)
    assert {file.name for file in folder.iterdir()} == {
        "checkpoint.json",
        "policy.safetensors",
        "state-000.safetensors",
    }
    for file in folder.iterdir():
        assert not any(word in file.read_bytes() for word in (b"Device", b"cpu:", bytes(folder.parent)))


@given(st.data())
def test_any_change_to_a_checkpoint_is_noticed(halfway, tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "changed"
    shutil.copytree(halfway[1].location.path, folder, dirs_exist_ok=True)
    file = data.draw(st.sampled_from(sorted(folder.iterdir())))
    content = bytearray(file.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    content[position:] = data.draw(st.sampled_from([b"", bytes([content[position] ^ 0x41]) + content[position + 1 :]]))
    file.write_bytes(content)
    with pytest.raises(DamagedCheckpointError, match=file.name):
        Checkpoint.open(Location.parse(folder)).check()


def test_a_newer_checkpoint_is_refused_but_not_taken_for_damaged(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", checkpoints.FORMAT_VERSION + 1)
        Snapshot({}, random_policy(), {"steps": 1}).write(tmp_path)
    with pytest.raises(InputError, match="newer Longrein") as caught:
        Checkpoint.open(Location.parse(tmp_path))
    assert not isinstance(caught.value, DamagedCheckpointError)


def test_large_state_is_spread_over_files(tmp_path):
    arrays = {f"rows/{index}": np.full(2**21, index, np.float32) for index in range(5)}
    Snapshot(arrays, random_policy(), {"steps": 1}).write(tmp_path)
    assert len(json.loads((tmp_path / "checkpoint.json").read_text())["files"]) == 4
    for name, array in Checkpoint.open(Location.parse(tmp_path)).arrays().items():
        assert (array == arrays[name]).all()


def test_the_history_grows_far_slower_than_the_run():
    rows = [sum(is_row_due(step - 4096, step) for step in range(4096, total, 4096)) for total in (10**6, 10**9)]
    assert rows[0] == 10**6 // 4096
    assert rows[1] < 10 * rows[0]


@pytest.mark.parametrize(("algo", "memory"), [("ppo", "gru"), ("sac", None)])
def test_init_from_takes_any_actor_and_its_normaliser(algo, memory):
    start = random_policy((Input((3,), ("state",)),), (5, 7), BoxHead("tanh", [-2], [2]), memory)
    running = trainer(f"env=Pendulum-v1 algo={algo} lr=0 num_envs=2 sac.warmup=0 ppo.epochs=1", init_policy=start)
    running.step()
    raw = np.random.default_rng(0).normal(size=(8, 3))
    np.testing.assert_allclose(running.policy().step(raw)[0], start.step({"state": raw})[0], atol=5e-3)


@pytest.mark.slow
def test_init_from_trains_the_weights_inside_branches_and_loops():
    start = random_policy((Input((3,), ("state",)),), (4,), BoxHead("tanh", [-2], [2]))
    start = with_own_probes(replace(start, layers=(*start.layers[:2], *branched_layers(4), start.layers[-1])))
    running = trainer("env=Pendulum-v1 num_envs=2 ppo.epochs=1", init_policy=start)
    raw = np.random.default_rng(0).normal(size=(8, 3))
    np.testing.assert_allclose(running.policy().step(raw)[0], start.step(raw)[0], atol=1e-5)
    running.step()
    for before, after in zip(all_layers(start.layers), all_layers(running.policy().layers), strict=True):
        if isinstance(before, Dense):
            assert 0 < np.abs(after.weight - before.weight).max() < 0.1


def test_init_from_refuses_an_actor_that_does_not_fit():
    with pytest.raises(InputError, match=r"takes observation\[17\], and the environment gives observation\[3\]"):
        trainer("env=Pendulum-v1", init_policy=random_policy())
