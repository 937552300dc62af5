"""Files that skrl's agents save, against the actions that its trainers take in an evaluation."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import yaml

from longrein import InputError

torch = pytest.importorskip("torch")
Runner = pytest.importorskip("skrl.utils.runner.torch").Runner
wrap_env = pytest.importorskip("skrl.envs.wrappers.torch").wrap_env


def model(kind, output="ACTIONS", activations="elu", source="OBSERVATIONS"):
    network = [{"name": "net", "input": source, "layers": [8, 6], "activations": activations}]
    return {"class": f"{kind}Mixin", "network": network, "output": output}


VALUE = model("Deterministic", "ONE")
CRITIC = model("Deterministic", "ONE", source="concatenate([OBSERVATIONS, ACTIONS])")
CRITICS = {f"{prefix}critic_{n}": CRITIC for prefix in ("", "target_") for n in (1, 2)}
CASES = {
    "shared": ("PPO", "Pendulum-v1", {"separate": False, "policy": model("Gaussian"), "value": VALUE}),
    "separate": ("PPO", "Pendulum-v1", {"policy": model("Gaussian", activations=["tanh", "selu"]), "value": VALUE}),
    "scaled": ("PPO", "Pendulum-v1", {"policy": model("Gaussian", "tanh(ACTIONS) * 2"), "value": VALUE}),
    "discrete": ("PPO", "Acrobot-v1", {"policy": model("Categorical", activations="tanh"), "value": VALUE}),
    "sac": ("SAC", "Pendulum-v1", {"policy": model("Gaussian", "2 * tanh(ACTIONS)"), **CRITICS}),
}


def saved_agent(case, folder, **experiment):
    algo, env, models = CASES[case]
    experiment = {"directory": str(folder), "write_interval": 0, "checkpoint_interval": 0, **experiment}
    scaler = {"observation_preprocessor": "RunningStandardScaler", "observation_preprocessor_kwargs": None}
    config = {
        "seed": 0,
        "models": {"separate": True, **models},
        "memory": {"class": "RandomMemory", "memory_size": 4},
        "agent": {"class": algo, **scaler, "experiment": experiment},
        "trainer": {"class": "SequentialTrainer", "timesteps": 1, "close_environment_at_exit": False},
    }
    config = yaml.safe_load(yaml.safe_dump(config).replace("null", "{}"))
    config["models"] = {role: copy.deepcopy(part) for role, part in config["models"].items()}
    agent = Runner(wrap_env(gym.make(env), verbose=False), copy.deepcopy(config)).agent
    for name in ("policy", "observation_preprocessor"):
        for key, tensor in agent.checkpoint_modules[name].state_dict().items():
            tensor.uniform_(0.5, 2) if "variance" in key else tensor.normal_(std=0.5)
    for name in ("checkpoints", "params"):
        (folder / name).mkdir()
    agent.experiment_dir = str(folder)
    agent.write_checkpoint(timestep=100, timesteps=100)
    (folder / "params/agent.yaml").write_text(yaml.safe_dump(config))
    return agent


def evaluated(agent, rows):
    with torch.no_grad():
        _, outputs = agent.act(torch.from_numpy(rows), None, timestep=0, timesteps=1)
    return outputs["mean_actions"].numpy() if "mean_actions" in outputs else outputs["net_output"].argmax(1).numpy()


@pytest.mark.parametrize("case", CASES)
def test_the_policy_acts_as_the_agent_does(case, tmp_path, load, observations, assert_plays):
    agent, rows = saved_agent(case, tmp_path), observations(6 if case == "discrete" else 3)
    policy, told = load(tmp_path)
    assert_plays(policy, rows, evaluated(agent, rows))
    assert "Assumed" not in told


def test_without_its_settings_it_assumes_or_asks(tmp_path, load, observations, assert_plays):
    for case in ("shared", "sac"):
        (tmp_path / case).mkdir()
        agent = saved_agent(case, tmp_path / case)
        (tmp_path / case / "params/agent.yaml").unlink()
        if case == "sac":
            with pytest.raises(InputError, match="Give --head"):
                load(tmp_path / case)
        policy, told = load(tmp_path / case, **{"head": "tanh", "env": "Pendulum-v1"} if case == "sac" else {})
        assert_plays(policy, observations(3), evaluated(agent, observations(3)))
        assert "The activation is elu" in told


def test_modules_stored_separately_find_each_other(tmp_path, load, observations, assert_plays):
    agent = saved_agent("separate", tmp_path, store_separately=True)
    assert_plays(load(tmp_path)[0], observations(3), evaluated(agent, observations(3)))
    (tmp_path / "checkpoints/observation_preprocessor_100.pt").unlink()
    with pytest.raises(InputError, match=r"observation_preprocessor.*was not saved.*--normalizer"):
        load(tmp_path)


def test_a_model_written_by_hand_in_the_layout_of_version_1(tmp_path, load, observations, assert_plays):
    nn = torch.nn
    parts = {"net": nn.Sequential(nn.Linear(3, 8), nn.ELU()), "value_layer": nn.Linear(8, 1)}
    policy = nn.ModuleDict({**parts, "mean_layer": nn.Linear(8, 2)})
    state = {"log_std_parameter": torch.zeros(2), **policy.state_dict()}
    scaler = {"running_mean": torch.ones(3), "running_variance": torch.full((3,), 4.0)}
    torch.save({"policy": state, "value": state, "state_preprocessor": scaler}, tmp_path / "best_agent.pt")
    rows = torch.from_numpy(np.clip((observations(3) - 1) / 2, -5, 5))
    imported, told = load(tmp_path)
    assert_plays(imported, observations(3), policy["mean_layer"](policy["net"](rows)).detach().numpy())
    assert "The actor is net,mean_layer" in told


def test_the_critics_scaler_and_a_clipped_mean_in_version_2(tmp_path, load):
    saved_agent("separate", tmp_path)
    file, settings = tmp_path / "checkpoints/agent_100.pt", tmp_path / "params/agent.yaml"
    modules, config = torch.load(file), yaml.safe_load(settings.read_text())
    modules["state_preprocessor"] = modules.pop("observation_preprocessor")
    config["agent"]["observation_preprocessor"] = None
    config["models"]["policy"]["clip_mean_actions"] = True
    torch.save(modules, file)
    settings.write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match="the head clip needs the bounds"):
        load(file)
    policy, _ = load(file, action_bounds="-1,1")
    assert (policy.normalizer, policy.head.squash) == (None, "clip")
