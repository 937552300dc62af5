"""Agents with CleanRL's layer names, against torch's forward pass; and the options that complete any actor."""

import json

import numpy as np
import pytest

from longrein import InputError

torch = pytest.importorskip("torch")
nn = torch.nn


def mlp(outputs, activation=nn.Tanh):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, outputs))
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.8)
    return network.requires_grad_(False)


@pytest.fixture
def ppo(tmp_path):
    """A continuous agent's file, and its raw outputs for given rows."""
    agent = nn.ModuleDict({"critic": mlp(1), "actor_mean": mlp(1)})
    torch.save({**agent.state_dict(), "actor_logstd": torch.zeros(1, 1)}, tmp_path / "ppo.cleanrl_model")
    return tmp_path / "ppo.cleanrl_model", lambda rows: agent.actor_mean(torch.tensor(np.float32(rows))).numpy()


def test_continuous_ppo_is_refused_until_its_statistics_are_given_or_denied(ppo, load, observations, assert_plays):
    with pytest.raises(InputError, match=r"normalises observations.*--normalizer FILE, or --normalizer none"):
        load(ppo[0])
    policy, _ = load(ppo[0], normalizer="none", head="none")
    assert_plays(policy, observations(3), ppo[1](observations(3)))
    assert len(policy.origin["warnings"]) == 1


def test_clipped_actions_are_refused_until_their_bounds_are_given(ppo, load):
    with pytest.raises(InputError, match=r"needs the bounds.*--action-bounds=LOW,HIGH or --env, or --head none"):
        load(ppo[0], normalizer="none")


def test_the_environment_in_the_folders_name_gives_the_bounds(ppo, tmp_path, load, observations, assert_plays):
    (folder := tmp_path / "runs/Pendulum-v1__ppo_continuous_action__1__1700000000").mkdir(parents=True)
    ppo[0].rename(folder / ppo[0].name)
    policy, _ = load(tmp_path, normalizer="none")
    assert_plays(policy, observations(3), ppo[1](observations(3)).clip(-2, 2))
    assert (policy.env, policy.control_period) == ("Pendulum-v1", 0.05)


@pytest.mark.parametrize("name", ["stats.npz", "stats.json"])
def test_given_statistics_get_the_tools_clip(name, ppo, tmp_path, load, observations, assert_plays):
    stats = {"mean": [1, 2, 3], "var": [4, 0.25, 1]}
    np.savez(tmp_path / "stats.npz", **stats)
    (tmp_path / "stats.json").write_text(json.dumps(stats))
    policy, told = load(ppo[0], normalizer=tmp_path / name, action_bounds=(-1.5, 3))
    seen = np.clip((observations(3) - [1, 2, 3]) / [2, 0.5, 1], -10, 10)
    assert_plays(policy, observations(3), ppo[1](seen).clip(-1.5, 3))
    assert "Warning" not in told


def test_a_given_head_and_key_are_applied(ppo, load, observations, assert_plays):
    policy, told = load(ppo[0], head="tanh", action_bounds="[0],[10]", obs_key="joints", normalizer="none")
    assert_plays(policy, [{"joints": row} for row in observations(3)], 5 + 5 * np.tanh(ppo[1](observations(3))))
    assert "The head is tanh, as given" in told


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPole-v1"}, "has 4 inputs and 2 outputs, but the network has 3 and 1"),
        ({"env": "Pendulum-v1", "head": "argmax"}, "does not fit the continuous actions"),
        ({"layers": "a,b", "action_bounds": "-1,1"}, "--layers cannot apply"),
        ({"network": 0, "action_bounds": "-1,1"}, "--network cannot apply"),
        ({"activation": "tahn"}, "Did you mean 'tanh'"),
        ({"activation": "relu:3"}, "take a number"),
        ({"head": "softmax"}, "--head is one of"),
        ({"head": "clip"}, "needs the bounds"),
        ({"head": "none", "action_bounds": "-1,1"}, "does not go with"),
        ({"action_bounds": "1,-1"}, "LOW below HIGH"),
        ({"action_bounds": "nan,1"}, "LOW below HIGH"),
        ({"action_bounds": "[0,0],[1,1]"}, "has 2 values, but the action has 1"),
        ({"normalizer": "nowhere.pkl"}, "nowhere.pkl does not exist"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(options, message, ppo, load):
    with pytest.raises(InputError, match=message):
        load(ppo[0], **{"normalizer": "none"} | options)


@pytest.mark.parametrize(("name", "activation"), [("actor", nn.Tanh), ("network", nn.ReLU)])
def test_discrete_ppo_and_dqn(name, activation, tmp_path, load, observations, assert_plays):
    agent = nn.ModuleDict({name: mlp(9, activation)} | ({"critic": mlp(1)} if name == "actor" else {}))
    torch.save(agent.state_dict(), tmp_path / "model")
    assert_plays(
        load(tmp_path / "model")[0], observations(3), agent[name](torch.tensor(observations(3))).argmax(-1).numpy()
    )


@pytest.mark.parametrize(
    "extra",
    [
        {"obs_shift": torch.zeros(3), "obs_div": torch.ones(3)},
        {"scaler": {"loc": np.zeros((1, 3)), "spread": np.ones((1, 3))}},
        {"whitening": ([0.0, 0.0, 0.0], [1.0, 1.0, 1.0])},
    ],
)
def test_statistics_under_names_of_the_users_own_are_not_passed_over(extra, tmp_path, load):
    moments = {"exp_avg": torch.zeros(3), "exp_avg_sq": torch.ones(3)}  # Of the last bias, which has that size too.
    checkpoint = {"model_state_dict": nn.ModuleDict({"network": mlp(3)}).state_dict(), "adam": {5: moments}}
    torch.save(checkpoint, tmp_path / "model")
    assert load(tmp_path / "model")[0].normalizer is None
    torch.save(checkpoint | extra, tmp_path / "model")
    with pytest.raises(InputError, match=f"{next(iter(extra))}.* may be observation statistics.*--normalizer"):
        load(tmp_path / "model")
    assert load(tmp_path / "model", normalizer="none")[0].normalizer is None


def test_td3_keeps_its_stored_bounds(tmp_path, load, observations, assert_plays):
    network = mlp(2, nn.ReLU)
    actor = nn.ModuleDict({"fc1": network[0], "fc2": network[2], "fc_mu": network[4]}).state_dict()
    actor |= {"action_scale": torch.tensor([5.0, 2]), "action_bias": torch.tensor([5.0, -1])}
    torch.save((actor, mlp(1).state_dict()), tmp_path / "model")
    expected = np.tanh(network(torch.tensor(observations(3))).numpy()) * [5, 2] + [5, -1]
    assert_plays(load(tmp_path / "model")[0], observations(3), expected)
