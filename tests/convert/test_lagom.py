"""Agents with lagom's layer names, against torch's forward pass."""

import pickle

import numpy as np
import pytest

from longrein import InputError

torch = pytest.importorskip("torch")
nn = torch.nn


def body(norms=False):
    parts = {"feature_layers": nn.ModuleList([nn.Linear(3, 8), nn.Linear(8, 6)])}
    return nn.ModuleDict(parts | ({"layer_norms": nn.ModuleList([nn.LayerNorm(8), nn.LayerNorm(6)])} if norms else {}))


def forward(network, activation, output, rows):
    x = torch.tensor(rows, dtype=torch.float32)
    for n, layer in enumerate(network.feature_layers):
        x = activation(layer(x))
        x = network.layer_norms[n](x) if "layer_norms" in network else x
    return output(x).detach().numpy()


def save(root, parts, iteration, config="env.id: Pendulum-v0"):
    agent, folder = nn.ModuleDict(parts), root / "logs/default/0/1770966829"
    torch.manual_seed(iteration)
    for parameter in agent.parameters():
        nn.init.normal_(parameter, std=0.8)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(agent.state_dict(), folder / f"agent_{iteration}.pth", _use_new_zipfile_serialization=False)
    (folder.parent / "config.yml").write_text(config)
    return folder


def test_ppo_takes_the_highest_iteration_with_its_own_moments(tmp_path, load, observations, assert_plays):
    policy, rows = body(), observations(3)
    policy["action_head"] = nn.ModuleDict({"mean_head": nn.Linear(6, 1)})
    for iteration in (1, 98, 245):
        folder = save(
            tmp_path, {"policy": policy, "value": body()}, iteration, "env.id: Pendulum-v0\nenv.standardize_obs: true"
        )
        mean, variance = np.array([1, -1, iteration / 100]), np.array([0.5, 2, 4])
        (folder / f"obs_moments_{iteration}.pth").write_bytes(pickle.dumps((mean, variance)))
    seen = np.clip((rows - mean) / np.sqrt(variance + 1e-8), -5, 5)
    expected = forward(policy, torch.tanh, policy.action_head.mean_head, seen).clip(-2, 2)
    for source in (tmp_path, folder.parent, folder, folder / "agent_245.pth"):
        assert_plays(load(source)[0], rows, expected)
    assert "untrained" in load(folder / "agent_1.pth")[1]
    (folder / "obs_moments_245.pth").unlink()
    with pytest.raises(InputError, match=r"obs_moments_245.pth is missing.*--normalizer"):
        load(tmp_path)


def test_sac_is_squashed_onto_the_environments_bounds(tmp_path, load, observations, assert_plays):
    actor = body()
    actor.update({"mean_head": nn.Linear(6, 1), "logstd_head": nn.Linear(6, 1)})
    save(tmp_path, {"actor": actor, "critic": body(), "critic_target": body()}, 5)
    expected = 2 * np.tanh(forward(actor, torch.relu, actor.mean_head, observations(3)))
    assert_plays(load(tmp_path)[0], observations(3), expected)


def test_vpg_normalises_each_layer_after_its_activation(tmp_path, load, observations, assert_plays):
    network, head = body(norms=True), nn.ModuleDict({"action_head": nn.Linear(6, 9)})
    parts = {"feature_network": network, "action_head": head, "V_head": nn.Linear(6, 1)}
    save(tmp_path, parts, 7, "env.normalize_obs: false")
    expected = forward(network, torch.relu, head.action_head, observations(3)).argmax(-1)
    assert_plays(load(tmp_path)[0], observations(3), expected)
    save(tmp_path, {**parts, "lstm": nn.LSTMCell(6, 6)}, 8)
    with pytest.raises(InputError, match="cannot express: lstm"):
        load(tmp_path)
