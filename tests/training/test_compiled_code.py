"""What a GPU would be given to run. JAX writes out each program before a backend compiles it, so a CPU can tell."""

import re

import jax
import pytest

import longrein
from longrein_training.envs.mjx.kind import single
from toy_mjx import Counter

HIDDEN = 37  # No array of a simulation has this size, so it tells the networks' products from the physics'.
PPO = {"ppo": {"rollout": 4, "minibatch": 8, "epochs": 1}}
SAC = {"algo": "sac", "sac": {"rollout": 4, "batch": 8, "warmup": 0}}
HOST_CALL = re.compile(r"@\w*callback\w*|stablehlo\.(?:infeed|outfeed|send|recv)\b|\w*pinned_host")


class Chatty(Counter):
    def step(self, state, action):
        jax.debug.callback(lambda _: None, action)
        return super().step(state, action)


class Multiplying(Counter):
    def reset(self, rng):
        state = super().reset(rng)
        return state.replace(reward=state.obs @ state.obs)

    def step(self, state, action):
        return super().step(state, action).replace(reward=state.obs @ state.obs)


@pytest.fixture
def programs(tmp_path):
    """Gives the text of each program that has been compiled during the test."""
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield lambda: [path.read_text() for path in tmp_path.glob("*.mlir")]
    jax.config.update("jax_dump_ir_to", "")


def iterate(env, settings):
    with longrein.Trainer({"env": env, "num_envs": 2, "network.hidden": [HIDDEN]} | settings) as trainer:
        trainer.step()


def host_calls(programs):
    return [call for text in programs for call in HOST_CALL.findall(text)]


def products(programs):
    """The lines that multiply matrices: those of the networks, and the others."""
    lines = [line for text in programs for line in text.splitlines() if "stablehlo.dot_general" in line]
    networks = [line for line in lines if re.search(f"[<x]{HIDDEN}x", line)]
    return networks, [line for line in lines if line not in networks]


def at_full_precision(lines):
    return {"precision = [HIGHEST, HIGHEST]" in line for line in lines}


@pytest.mark.parametrize("settings", [PPO, PPO | {"network.memory": "gru"}, SAC], ids=["ppo", "ppo-gru", "sac"])
def test_the_rollout_and_the_update_are_one_program_each_and_never_call_the_host(programs, settings):
    iterate(Counter, settings | {"resources.learner_threads": 1})  # As on a GPU, PPO's update is then not split.
    with_networks = [text for text in programs() if products([text])[0]]
    assert len(with_networks) == 2
    assert all("stablehlo.while" in text for text in with_networks)
    assert host_calls(programs()) == []


def test_a_call_to_the_host_would_be_found(programs):
    iterate(Chatty, PPO)
    assert host_calls(programs())


def test_a_longer_iteration_copies_no_more_arrays_to_the_device(capfd):
    def copies(rollout, epochs):
        ppo = {"rollout": rollout, "minibatch": 4, "epochs": epochs}
        with longrein.Trainer({"env": Counter, "num_envs": 2, "network.hidden": [4], "ppo": ppo}) as trainer:
            trainer.step()
            capfd.readouterr()
            with jax.transfer_guard_host_to_device("log_explicit"):
                trainer.step()
        return capfd.readouterr().err.count("host-to-device transfer")

    assert copies(rollout=2, epochs=1) == copies(rollout=16, epochs=3) > 0


@pytest.mark.slow
def test_training_keeps_mjx_on_the_device_at_full_precision_and_the_networks_at_the_default(programs):
    iterate("playground:CartpoleBalance", PPO)
    networks, physics = products(programs())
    assert at_full_precision(physics) == {True}
    assert at_full_precision(networks) == {False}
    assert host_calls(programs()) == []


def test_evaluation_resets_and_steps_mjx_at_full_precision(programs):
    env = single(Multiplying(), "Multiplying")
    env.reset(seed=0)
    env.step([0])
    _, physics = products(programs())
    assert len(physics) == 2
    assert at_full_precision(physics) == {True}


def test_the_networks_take_the_precision_that_jax_is_set_to(programs):
    with jax.default_matmul_precision("highest"):
        iterate(Counter, PPO)
    assert at_full_precision(products(programs())[0]) == {True}
