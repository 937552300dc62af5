"""PPO over several devices, which XLA makes of the host's CPU."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_policy.file import read_policy
from longrein_training.envs.kinds import make_env
from longrein_training.rendering.renderer import VideoRenderer
from trainers import advance, opened, restored, saved, settings, trainer

SMALL = "num_envs=8 ppo.rollout=8 ppo.minibatch=32 ppo.epochs=2 network.hidden=16 steps=192 resources.gpus=4"
CASES = {
    "host": f"env=InvertedPendulum-v5 {SMALL}",
    "device": f"env=toy_mjx:Counter env_kwargs.episode_length=3 network.memory=gru {SMALL}",
}
ON_FOUR = """
import re, sys
from pathlib import Path
import jax
from trainers import *
for folder, text in zip(map(Path, sys.argv[1::2]), sys.argv[2::2]):
    running = restored(trainer(text), opened(folder / "first-on-one"))
    assert "on 4 cpu devices" in running.engine.notes(0)[0]
    update = running.engine.update
    def watched(carry, batch, *arguments):
        compiled = update.lower(carry, batch, *arguments).compile()
        # The devices add up gradients and means, and exchange no samples.
        assert set(re.findall(r" (all-[a-z-]+|collective-[a-z]+)\\(", compiled.as_text())) == {"all-reduce"}
        assert compiled.input_shardings[0][1].rollout.obs.rows.shard_shape((8, 8, 1)) == (8, 2, 1)
        assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(carry))
        return update(carry, batch, *arguments)
    running.engine.update = watched
    saved(advance(running, 128), folder / "second-on-four")
"""
WARP_ON_TWO = """
import numpy as np
from training.test_physics import SHORT, opened, unroll
on_two, on_one = opened(f"{SHORT} physics=warp resources.gpus=2"), opened(f"{SHORT} physics=native")
found, expected = unroll(on_two), unroll(on_one)
on_two.close(), on_one.close()  # A simulator's call that is still under way would keep Python from ending.
assert [part.data.shape[1] for part in found.obs.addressable_shards] == [2, 2]
np.testing.assert_allclose(found.next_obs, expected.next_obs, atol=2e-3)
"""


def run_on_four_devices(code, *arguments):
    flags = f"{os.getenv('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])])
    env = os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": path}
    # On a CPU, a device that waits for the others holds one of XLA's threads. With too few, they all wait for ever.
    code = f"import os, jax\nos.environ.update(PJRT_NPROC='32')\njax.devices()\n{code}"
    subprocess.run([sys.executable, "-c", code, *arguments], env=env, check=True, timeout=900)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """An iteration on one device, then the next on four."""
    made = {name: tmp_path_factory.mktemp(name) for name in CASES}
    for name, text in CASES.items():
        saved(advance(trainer(text), 64), made[name] / "first-on-one")
    run_on_four_devices(ON_FOUR, *(part for name, text in CASES.items() for part in (made[name], text)))
    return made


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_an_update_on_four_devices_matches_one_and_resumes_on_one(folders, tmp_path, name):
    running, on_four = trainer(CASES[name]), opened(folders[name] / "second-on-four")
    running.restore(first := opened(folders[name] / "first-on-one"))
    on_one = saved(advance(running, 128), tmp_path / "second-on-one").arrays()
    kernel = "learner/carry/actor/params/layers_0/kernel"
    assert not np.allclose(on_one[kernel], first.arrays()[kernel])
    for key in set(on_one) - {"history/seconds"}:
        np.testing.assert_allclose(on_four.arrays()[key], on_one[key], rtol=1e-3, atol=2e-6, err_msg=key)
    assert advance(restored(running, on_four)).steps == 192


@pytest.mark.slow
def test_a_policy_from_four_devices_verifies_and_is_filmed_on_one(folders):
    policy, env = read_policy(opened(folders["host"] / "second-on-four").policy), make_env("InvertedPendulum-v5", {})
    video_renderer = VideoRenderer(env)
    assert run_episode(policy, env, 0, 5, video_renderer.capture).length > 1
    assert video_renderer.finish(), video_renderer.problem


@pytest.mark.slow
def test_each_device_runs_warp_on_its_own_simulations_with_their_own_models():
    run_on_four_devices(WARP_ON_TWO)


@pytest.mark.parametrize("algo", ["ppo.rollout=8 ppo.epochs=1", "algo=sac sac.warmup=0 sac.batch=8"])
def test_the_parameters_and_the_optimisers_state_stay_on_the_device(algo, tmp_path):
    """Each update is handed the very arrays that the one before gave, or that a restore has put there."""
    running = trainer(f"env=toy_envs:Toy num_envs=2 network.hidden=4 {algo}")
    given, returned = [], []
    update = running.engine.update

    def watched(carry, *arguments):
        given.append(jax.tree.leaves(carry))
        results = update(carry, *arguments)
        returned.append(jax.tree.leaves(results))
        return results

    running.engine.update = watched
    running.step()
    checkpoint = saved(running, tmp_path / "checkpoint")
    running.step()
    restored(running, checkpoint).step()
    assert all(isinstance(leaf, jax.Array) for leaves in given for leaf in leaves)
    assert set(map(id, given[1])) <= set(map(id, returned[0]))


@pytest.mark.parametrize(
    ("text", "message"),
    [("num_envs=6", "cannot share evenly"), ("algo=sac", "at most one GPU"), ("resources.gpus=1.5", "whole number")],
)
def test_gpus_that_cannot_be_used_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        settings(f"env=Pendulum-v1 {text}" + " resources.gpus=4" * ("gpus" not in text))
