"""Checkpoints from RLlib's algorithms, against the actions that their own env runners send to the environment."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from longrein import InputError
from longrein_cluster.runtime.connect import connect

torch = pytest.importorskip("torch")
algorithms = pytest.importorskip("ray.rllib.algorithms")
connectors = pytest.importorskip("ray.rllib.connectors.env_to_module")
preprocessors = pytest.importorskip("ray.rllib.connectors.env_to_module.observation_preprocessor")
pytestmark = pytest.mark.ray

BOX = spaces.Box(-np.inf, np.inf, (5,))
BOUNDED = spaces.Box(np.float32([0, -3]), np.float32([10, 1]))
DICT = spaces.Dict([("z", spaces.Box(-np.inf, np.inf, (3,))), ("a", spaces.Discrete(3))])
BOXES = spaces.Dict({"z": spaces.Box(-np.inf, np.inf, (3,)), "a": spaces.Box(-np.inf, np.inf, (2,))})


@pytest.fixture(scope="module", autouse=True)
def cluster(ray_address):
    with connect(ray_address):
        yield


def recording_env(observations, actions, log):
    class Recording(gym.Env):
        observation_space, action_space = observations, actions

        def __init__(self, config=None):
            self.rng = np.random.default_rng(0)

        def observe(self):
            # Far out once the filter's statistics are frozen, so that its clip and the action's bounds apply.
            spread = self.rng.choice([0.5, 2, 40]) if log.get("frozen") else 1
            row = np.float32(3 + spread * self.rng.normal(size=5))
            second = row[3:] if observations is BOXES else self.rng.integers(3)
            self.last = row if observations is BOX else {"z": row[:3], "a": second}
            return self.last

        def reset(self, *, seed=None, options=None):
            log.setdefault("episodes", []).append([])
            return self.observe(), {}

        def step(self, action):
            log["episodes"][-1].append((self.last, np.array(action)))
            return self.observe(), 0.0, len(log["episodes"][-1]) == 12, False, {}

    return Recording


def save_and_play(config, folder, observations=BOX, actions=BOUNDED):
    """Save a checkpoint with random weights and a used filter. Gives one episode's observations and actions."""
    log = {}
    config = config.environment(recording_env(observations, actions, log)).env_runners(num_env_runners=0, explore=False)
    is_new = config.enable_rl_module_and_learner
    algo = (config if is_new else config.env_runners(rollout_fragment_length=40)).build_algo()
    try:
        torch.manual_seed(0)
        network = algo.learner_group._learner.module["default_policy"] if is_new else algo.get_policy().model
        for parameter in network.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        runner = algo.env_runner
        if is_new:
            runner.module.set_state(network.get_state(inference_only=True))
            sample = lambda: runner.sample(num_episodes=2, explore=False)  # noqa: E731
        else:
            sample = runner.sample
        sample()
        if is_new:
            for step in runner._env_to_module.connectors:
                step._update_stats = False
        else:
            algo.get_policy().agent_connectors.in_eval()
        log["frozen"] = True
        algo.save_to_path(folder) if is_new else algo.save(str(folder))
        sample()
    finally:
        algo.stop()
    return zip(*[episode for episode in log["episodes"] if len(episode) == 12][-1], strict=True)


def new(algo, *steps, **model):
    config = algo().rl_module(model_config={"fcnet_hiddens": [9, 7], **model})
    return config.env_runners(env_to_module_connector=lambda env, spaces, device: [step() for step in steps])


def old(algo, observation_filter="MeanStdFilter", **model):
    config = algo().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config = config.env_runners(observation_filter=observation_filter)
    model = {"fcnet_hiddens": [9, 7], **model}
    if algo is algorithms.SACConfig:
        return config.training(
            policy_model_config=model, replay_buffer_config={"type": "MultiAgentPrioritizedReplayBuffer"}
        )
    return config.training(model=model, train_batch_size=40, minibatch_size=20)


PPO, SAC = algorithms.PPOConfig, algorithms.SACConfig
FILTER, FLATTEN = connectors.MeanStdFilter, connectors.FlattenObservations
CASES = {
    "new ppo": lambda: (new(PPO, FILTER),),
    "new ppo, head layers": lambda: (
        new(PPO, fcnet_activation="swish", fcnet_use_layernorm=True, head_fcnet_hiddens=[5], free_log_std=True),
    ),
    "new ppo, clipped": lambda: (
        new(PPO, vf_share_layers=True).environment(normalize_actions=False, clip_actions=True),
    ),
    "new ppo, lstm": lambda: (new(PPO, use_lstm=True, lstm_cell_size=6, fcnet_activation="relu"),),
    "new ppo, dict": lambda: (new(PPO, FLATTEN, FILTER), DICT, spaces.MultiDiscrete([3, 4])),
    "old ppo": lambda: (old(PPO, fcnet_activation="elu", post_fcnet_hiddens=[5], free_log_std=True),),
    "old ppo, lstm": lambda: (old(PPO, "NoFilter", use_lstm=True, lstm_cell_size=6),),
    "old ppo, dict": lambda: (old(PPO), BOXES, spaces.Discrete(7)),
    "old sac": lambda: (old(SAC),),
}


@pytest.mark.parametrize("case", CASES)
def test_the_policy_acts_as_the_env_runner_does(case, tmp_path, load, assert_plays):
    config, *env_spaces = CASES[case]()
    rows, actions = save_and_play(config, tmp_path / "trial/checkpoint_000003", *env_spaces)
    policy, told = load(tmp_path)
    assert_plays(policy, rows, actions)
    assert "Warning" not in told


def test_new_sac_is_squashed_and_a_lone_module_needs_its_filter(tmp_path, load, assert_plays):
    config = new(SAC, FILTER, fcnet_activation="relu", fusionnet_hiddens=[4]).environment(normalize_actions=False)
    rows, means = save_and_play(config, tmp_path / "all")
    # RLlib's own deterministic action skips the tanh that SAC trains with, so its runner gives the raw means.
    module = tmp_path / "all/learner_group/learner/rl_module/default_policy"
    for source in (tmp_path / "all", module, module / "module_state.pkl"):
        assert_plays(load(source)[0], rows, np.tanh(means))
    shutil.copytree(module, tmp_path / "lone")
    with pytest.raises(InputError, match=r"observation filter.*--normalizer none"):
        load(tmp_path / "lone")
    policy, _ = load(tmp_path / "lone", normalizer="none")
    assert (policy.head.squash, policy.head.high.tolist()) == ("tanh", [10, 1])
    shutil.copytree(module, module.with_name("rival"))
    with pytest.raises(InputError, match="0: default_policy\n  1: rival"):
        load(tmp_path / "all")
    assert "Network 1 is rival" in load(tmp_path / "all", network="rival")[1]
    shutil.rmtree(tmp_path / "all/env_runner")
    with pytest.raises(InputError, match=r"env_runner/ is missing.*--normalizer"):
        load(tmp_path / "all", network="rival")


@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_filter_without_statistics_is_refused(stack, tmp_path, load):
    config = new(PPO, FILTER) if stack == "new" else old(PPO)
    algo = config.environment(recording_env(BOX, BOUNDED, {})).env_runners(num_env_runners=0).build_algo()
    try:
        algo.save_to_path(tmp_path) if stack == "new" else algo.save(str(tmp_path))
    finally:
        algo.stop()
    with pytest.raises(InputError, match=r"(?i)filter is (empty|missing).*--normalizer"):
        load(tmp_path)
    assert load(tmp_path, normalizer="none")[0].normalizer is None


def test_a_custom_connector_is_refused(tmp_path, load):
    class Doubled(preprocessors.SingleAgentObservationPreprocessor):
        def preprocess(self, observation, episode):
            return 2 * observation

    save_and_play(new(PPO, Doubled), tmp_path)
    with pytest.raises(InputError, match="it uses Doubled"):
        load(tmp_path)
