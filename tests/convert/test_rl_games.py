"""Files that rl_games' agents saved, against the actions of its players. See fixtures/rl_games/make.py."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from longrein import InputError
from longrein_base.storage import Location
from longrein_policy.importers.readers.files import read_file

FIXTURES = Path(__file__).parents[1] / "fixtures/rl_games"
BOUNDS = {"action_bounds": "[0,-3],[10,1]"}


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text()).values()


@pytest.mark.parametrize("name", ["ppo", "lstm", "gru", "multi", "sac"])
def test_the_policy_acts_as_the_player_does(name, load, assert_plays):
    policy, told = load(FIXTURES / name, **BOUNDS if name in ("ppo", "lstm") else {})
    assert_plays(policy, *expected(name))
    assert "The activation is" not in told


def test_without_its_settings_it_says_what_it_assumes(tmp_path, load, assert_plays):
    shutil.copy(FIXTURES / "lstm/nn/lstm.pth", tmp_path / "last_Ant_ep_900_rew_9999.5.pth")
    shutil.copy(FIXTURES / "ppo/nn/ppo.pth", tmp_path / "last_Ant_ep_1000_rew__12.3_.pth")
    policy, told = load(tmp_path, **BOUNDS)
    assert_plays(policy, *expected("ppo"))
    assert "The activation is elu" in told
    assert load(tmp_path)[0].head.high.tolist() == [1, 1]
    policy, told = load(tmp_path / "last_Ant_ep_900_rew_9999.5.pth", activation="relu", **BOUNDS)
    assert_plays(policy, *expected("lstm"))
    assert "comes before the MLP" in told


def test_the_settings_decide_the_head_and_may_refuse_the_network(tmp_path, load):
    shutil.copytree(FIXTURES / "lstm", tmp_path, dirs_exist_ok=True)
    params = yaml.safe_load((tmp_path / "params/agent.yaml").read_text())["params"]

    def loaded():
        (tmp_path / "params/agent.yaml").write_text(yaml.safe_dump({"params": params}))
        return load(tmp_path)

    params["env"] = {"clip_actions": 100.0}
    policy, _ = loaded()
    assert (policy.head.squash, policy.head.high.tolist()) == ("rescale", [100, 100])
    params["config"]["clip_actions"] = False
    assert loaded()[0].head.high.tolist() == [math.inf] * 2
    params["network"]["rnn"]["concat_input"] = True
    with pytest.raises(InputError, match="concat_input"):
        loaded()


@pytest.mark.parametrize("limit", [0.5, 5.0, 1e4])
def test_raw_observations_are_clipped_as_in_training(limit, tmp_path, load, observations, assert_plays):
    shutil.copytree(FIXTURES / "ppo", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob("*.yaml")
    settings = yaml.safe_load(file.read_text())
    unclipped, _ = load(tmp_path)
    settings["params"]["env"] = {"clip_observations": limit}
    file.write_text(yaml.safe_dump(settings))
    rows = observations(unclipped.feature_width)
    assert_plays(load(tmp_path)[0], rows, unclipped.act(np.clip(rows, -limit, limit)))


def test_a_normaliser_that_the_settings_name_must_be_there(tmp_path, load):
    torch = pytest.importorskip("torch")
    shutil.copytree(FIXTURES / "ppo", tmp_path, dirs_exist_ok=True)
    weights = read_file(Location(str(tmp_path / "nn/ppo.pth")))["model"]
    network = {name: torch.tensor(array) for name, array in weights.items() if "a2c_network" in name}
    torch.save({"model": network}, tmp_path / "nn/ppo.pth")
    with pytest.raises(InputError, match=r"normalize_input.*--normalizer"):
        load(tmp_path)
