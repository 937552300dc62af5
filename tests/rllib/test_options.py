"""What the RLlib engine takes and refuses, and what its trials occupy. No Ray is started."""

import re

import pytest

from longrein_base.errors import InputError
from longrein_cluster.runtime.nodes import Node
from longrein_cluster.tuning.bundles import allocate_rllib
from longrein_cluster.tuning.placement import allocate
from longrein_training.configure.sweep import axes
from longrein_training.configure.trial import make_trial_spec
from longrein_training.engines.rllib.options import MAPPED, OPTIONS
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.settings.schema import ResourceSettings
from trainers import settings

RLLIB = "env=Pendulum-v1 engine=rllib"


def config_of(text):
    from longrein_training.engines.rllib.algorithms import ALGORITHMS
    from longrein_training.engines.rllib.config import make_config

    wanted = settings(f"{RLLIB} {text}")
    trial = make_trial_spec(wanted, prepare_env(EnvRequest(wanted)).spec)
    return make_config(trial, ALGORITHMS[wanted.algo](trial))


@pytest.mark.parametrize("algo", OPTIONS)
def test_every_option_is_one_of_rllibs_own(algo):
    stock = type(config_of(f"algo={algo}"))()
    assert [name for name in OPTIONS[algo] | MAPPED[algo] if not hasattr(stock, name)] == []


def test_settings_map_onto_rllibs_and_the_rest_passes_through():
    ours = "gamma=0.9 ppo.clip=0.3 num_envs=8 ppo.rollout=32 ppo.minibatch=64 network.hidden=8,4"
    config = config_of(f"{ours} rllib.num_env_runners=2 rllib.num_learners=2 rllib.kl_target=3e-2")
    assert (config.gamma, config.clip_param, config.kl_target) == (0.9, 0.3, 0.03)
    assert (config.num_envs_per_env_runner, config.minibatch_size, config.total_train_batch_size) == (4, 32, 256)
    assert config.model_config["fcnet_hiddens"] == [8, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rllib.num_env_runner=2", "Did you mean 'rllib.num_env_runners'?"),
        ("rllib.env_runners.num_env_runners=2", "Did you mean 'rllib.num_env_runners'?"),
        ("rllib.num_env_runners=two", "'rllib.num_env_runners' cannot be 'two'"),
        ("rllib.num_env_runners=3", "cannot be shared evenly"),
        ("rllib.clip_param=0.1", "Set 'ppo.clip' instead"),
        ("rllib.evaluation_interval=1", "cannot honour 'rllib.evaluation_interval'"),
        ("rllib.model_config.use_lstm=true", "cannot honour 'rllib.model_config.use_lstm'"),
        ("network.memory=gru", "cannot honour 'network.memory'"),
        ("algo=sac sac.actor_every=2", "cannot honour 'sac.actor_every'"),
        ("algo=sac rllib.num_learners=2", "does not share its temperature"),
        ("resources.gpus=4 rllib.num_learners=2", "cannot exceed"),
        ("sweep.params.rllib.num_env_runners=1,2", "cannot be swept"),
    ],
)
def test_what_cannot_be_honoured_is_refused(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        axes(settings(f"{RLLIB} {text}"))


def test_rllibs_options_are_refused_on_the_jax_engine():
    with pytest.raises(InputError, match="needs engine=rllib"):
        settings("env=Pendulum-v1 rllib.kl_coeff=0")


@pytest.mark.parametrize(
    ("text", "nodes", "strict", "expected"),
    [
        ("", [Node(4, 0), Node(8, 0)], True, (8, 0, 0, 9)),
        ("", [Node(1, 0)], True, (0, 0, 0, 1)),
        ("rllib.num_env_runners=2", [Node(2, 0)], True, (2, 0, 0, 1.5)),
        ("resources.gpus=2", [Node(4, 1), Node(4, 1)], True, (4, 2, 2, 7)),
        ("resources.gpus=2 rllib.num_env_runners=16", [Node(2, 0)], False, (1, 0, 0, 2)),
    ],
)
def test_a_trial_takes_runners_learners_gpus_and_cores(text, nodes, strict, expected):
    allocation = allocate_rllib(settings(f"{RLLIB} {text}"), 1, nodes, strict=strict)
    assert (
        allocation.settings["rllib.num_env_runners"],
        allocation.settings["rllib.num_learners"],
        allocation.gpus,
        allocation.cpus,
    ) == expected
    assert sum(bundle.get("GPU", 0) for bundle in allocation.bundles) == allocation.gpus


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rllib.num_env_runners=16", "needs 17 cores"),
        ("resources.gpus=2", "the cluster has 1"),
        ("rllib.custom_resources_per_env_runner.licence=1", "no node of the cluster has"),
    ],
)
def test_a_trial_that_can_never_be_placed_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        allocate_rllib(settings(f"{RLLIB} {text}"), 1, [Node(2, 1)], strict=True)


def test_the_jax_engine_needs_its_gpus_on_one_node():
    wanted, nodes = ResourceSettings(gpus=4), [Node(8, 2), Node(8, 2)]
    with pytest.raises(InputError, match="largest node has 2"):
        allocate(wanted, 1, nodes, strict=True)
    assert allocate(wanted, 1, nodes, strict=False).gpus == 2
    assert allocate(wanted, 4, [*nodes, Node(8, 8)], strict=True).at_once == 2
