"""rsl_rl's own models against its own forward pass. Older layouts are the same weights under their older names."""

import pickle
import re

import numpy as np
import pytest
import yaml

from longrein import InputError

torch = pytest.importorskip("torch")
models = pytest.importorskip("rsl_rl.models")
TensorDict = pytest.importorskip("tensordict").TensorDict

GAUSSIAN = {"class_name": "GaussianDistribution"}


def make(rows, **settings):
    """The actor's state dict and settings, and its actions for the rows as one episode."""
    torch.manual_seed(0)
    settings = {
        "hidden_dims": [9, 7],
        "activation": "elu",
        "obs_normalization": True,
        "distribution_cfg": GAUSSIAN,
        **settings,
    }
    batch = TensorDict({"policy": torch.tensor(rows)}, [len(rows)])
    model_class = models.RNNModel if "rnn_type" in settings else models.MLPModel
    model = model_class(batch, {"actor": ["policy"]}, "actor", 4, **pickle.loads(pickle.dumps(settings)))
    model.update_normalization(batch[:6])
    with torch.no_grad():
        actions = np.array([model.eval()(batch[n : n + 1])[0].numpy() for n in range(len(rows))])
    return model.state_dict(), settings, actions


def save(folder, checkpoint, settings=None):
    (folder / "params").mkdir(exist_ok=True)
    torch.save({**checkpoint, "iter": 1, "infos": None}, folder / "model_1.pt")
    if settings:
        (folder / "params/agent.yaml").write_text(yaml.dump(settings))


CASES = {
    "plain": {"activation": "lrelu", "obs_normalization": False},
    "lstm": {"activation": "selu", "rnn_type": "lstm", "rnn_hidden_dim": 6, "rnn_num_layers": 2},
    "gru": {"activation": "crelu", "rnn_type": "gru", "rnn_hidden_dim": 6},
    "deviations in the output": {"distribution_cfg": {"class_name": "HeteroscedasticGaussianDistribution"}},
    "sac": {"distribution_cfg": {"class_name": "SquashedGaussianDistribution", "action_range": (-1.0, 3.0)}},
    "no distribution": {"activation": "gelu", "distribution_cfg": None},
}


@pytest.mark.parametrize("case", CASES)
def test_the_policy_acts_as_the_model_does(case, tmp_path, load, observations, assert_plays):
    state, settings, actions = make(observations(5), **CASES[case])
    save(tmp_path, {"actor_state_dict": state}, {"policy": {}, "actor": settings})
    policy, told = load(tmp_path)
    assert_plays(policy, observations(5), actions)
    assert "Assumed" not in told


@pytest.mark.parametrize(("version", "role"), [(2, "actor"), (3, "actor"), (3, "student")])
def test_older_layouts(version, role, tmp_path, load, observations, assert_plays):
    state, _, actions = make(observations(5), activation="tanh", rnn_type="gru", rnn_hidden_dim=6)
    names = {"mlp": role, "rnn": f"memory_{role[0]}", "obs_normalizer": f"{role}_obs_normalizer"}
    state = {re.sub(r"^\w+", lambda m: names.get(m[0], m[0]), key): value for key, value in state.items()}
    state |= {"std": state.pop("distribution.std_param"), "critic.0.weight": torch.ones(1, 5)}
    checkpoint = {"model_state_dict": state}
    if version == 2:
        checkpoint["obs_norm_state_dict"] = {
            key.partition(".")[2]: state.pop(key) for key in list(state) if "norm" in key
        }
    save(tmp_path, checkpoint)
    assert "Assumed: The activation is elu" in load(tmp_path)[1]
    (tmp_path / "cfgs.pkl").write_bytes(pickle.dumps([{"num_actions": 4}, {"policy": {"activation": "tanh"}}]))
    (tmp_path / "params/env.yaml").write_text(
        "sim: {dt: 0.005}\ndecimation: 4\nids: !!python/object/apply:builtins.slice [1]"
    )
    policy, _ = load(tmp_path)
    assert_plays(policy, observations(5), actions)
    assert policy.control_period == 0.02


def test_what_cannot_be_expressed_or_known_is_refused(tmp_path, load, observations):
    state, settings, _ = make(observations(5), distribution_cfg={"class_name": "BetaDistribution"})
    save(tmp_path, {"actor_state_dict": state})
    with pytest.raises(InputError, match="--head"):
        load(tmp_path)
    save(tmp_path, {"actor_state_dict": state}, {"actor": settings})
    with pytest.raises(InputError, match="BetaDistribution"):
        load(tmp_path)
    save(tmp_path, {"actor_state_dict": {**make(observations(5))[0], "estimator.0.weight": torch.ones(2, 2)}})
    with pytest.raises(InputError, match=r"cannot express: estimator\.0\.weight"):
        load(tmp_path)


def test_edited_settings_are_read(tmp_path, load, observations):
    save(tmp_path, {"actor_state_dict": make(observations(5))[0]})
    (tmp_path / "params/agent.yaml").write_bytes("\ufeffpolicy:\r\n  activation:\xa0Tanh\r\n".encode())
    policy, told = load(tmp_path)
    assert policy.layers[1].function == "tanh"
    assert "Warning" not in told


@pytest.mark.parametrize("text", ["policy:\n\tactivation: tanh", ""])
def test_no_default_stands_in_for_damaged_settings(text, tmp_path, load, observations):
    save(tmp_path, {"actor_state_dict": make(observations(5))[0]})
    (tmp_path / "params/agent.yaml").write_text(text)
    with pytest.raises(InputError, match=r"agent\.yaml .*Restore it, or give --activation"):
        load(tmp_path)
    policy, told = load(tmp_path, activation="tanh")
    assert policy.layers[1].function == "tanh"
    assert "Warning: agent.yaml" in told


def test_a_normaliser_that_the_settings_name_must_be_there(tmp_path, load, observations):
    state, settings, _ = make(observations(5), obs_normalization=False)
    save(tmp_path, {"actor_state_dict": state}, {"actor": settings | {"obs_normalization": True}})
    with pytest.raises(InputError, match=r"ask for a normaliser.*--normalizer"):
        load(tmp_path)
    assert load(tmp_path, normalizer="none")[0].normalizer is None
