"""Policies that are no plain list of layers, from ONNX and TorchScript, against the modules themselves."""

import copy

import numpy as np
import pytest

from longrein import InputError
from torch_programs import FORMS, outputs, save, seeded, torch

nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.encoder = nn.Sequential(nn.Linear(6, 8), nn.ELU(), nn.Linear(8, 4)), nn.Linear(6, 4)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("std", torch.ones(6))
        self.register_buffer("order", torch.tensor([3, 0, 2, 1]))


class Estimator(Net):
    def forward(self, x):
        estimate = self.encoder(x)
        return self.body(torch.cat([x[:, :2], estimate[:, :1], functional.normalize(estimate[:, 1:], dim=-1)], 1))


class TwoHeads(Net):
    def forward(self, x):
        x = ((x.clamp(-3, 3) - self.mean) / self.std).clamp(-2, 2)
        return torch.cat([torch.tanh(self.body(x))[:, self.order], self.encoder(x)], -1)


class Wrapper(Net):
    def forward(self, x):
        x[:, :3] *= 0.25
        full = torch.zeros(x.shape[0], 6)
        full[:, 1:4] = x[:, 2:5]
        full[:, 5] = x[:, 0] + x[:, 5]
        action = torch.zeros(x.shape[0], 7)
        action[:, self.order] = self.body(full)
        return action


class Bounded(Net):
    def forward(self, x):
        assert x.dim() == 2
        assert not torch.isnan(x).any(), "NaN"
        with torch.no_grad():
            x = torch.max(torch.min(x, self.std), -self.std).type_as(self.mean)
            return 1 - self.body(x).narrow(1, 1, 3).clamp_min(-0.5)


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.experts = nn.Conv1d(8, 12, 1, groups=4)

    def forward(self, x):
        actions = self.experts(self.body[0](x).unsqueeze(-1)).view(-1, 4, 3)
        return (torch.softmax(self.encoder(x), -1).unsqueeze(-1) * actions).sum(1)


class Window(Net):
    """This network reads its input as three frames, with a convolution and with a GRU."""

    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(2, 2, 2, stride=2, padding=1), nn.GRU(2, 2, batch_first=True)

    def forward(self, x):
        frames = x.reshape(-1, 3, 2)
        return self.body(torch.cat([self.conv(frames.permute(0, 2, 1)).flatten(1), self.gru(frames)[0][:, -1]], 1))


class NearlySwish(Net):
    def forward(self, x):
        return self.body(x * torch.sigmoid(1.01 * x))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [Estimator, TwoHeads, Wrapper, Bounded, Experts, Window, NearlySwish])
def test_the_policy_acts_as_the_module_does(make, form, tmp_path, load, observations, assert_plays):
    module = seeded(make())
    policy, _ = load(save(module, form, tmp_path / "f", torch.ones(1, 6)), **sizes_for(make, form))
    assert_plays(policy, observations(6), outputs(module, observations(6)))


def sizes_for(make, form):
    return {"input_sizes": 6} if (make, form) == (Wrapper, "script") else {}


class Cells(Net):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRUCell(6, 4), nn.LSTMCell(4, 4)

    def forward(self, x, g, h, c):
        g = self.gru(x, g)
        h, c = self.lstm(g, (h, c))
        return self.body(torch.cat([h, x[:, :2]], 1)), c, g, h


class Stacked(Net):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRU(6, 4), nn.GRU(4, 4)

    def forward(self, x, state):
        y, first = self.first(x[None], state[:1])
        y, second = self.second(y, state[1:])
        return self.body(torch.cat([y[0], x[:, :2]], 1)), torch.cat([first, second])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [Cells, Stacked])
def test_states_that_are_inputs_and_outputs_are_fed_back(make, form, tmp_path, load, observations, assert_plays):
    module = seeded(make())
    states = [torch.zeros(1, 4) for _ in range(3)] if make is Cells else [torch.zeros(2, 1, 4)]
    sizes = {"input_sizes": "6,2x1x4"} if (make, form) == (Stacked, "script") else {}
    policy, _ = load(save(module, form, tmp_path / "f", torch.zeros(1, 6), *states), **sizes)
    expected = []
    for row in observations(6):
        action, *states = module(torch.from_numpy(row[None]), *states)
        states = [*states[1:], states[0]]
        expected.append(action[0].detach().numpy())
    assert_plays(policy, observations(6), expected)


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.past_state = torch.zeros(1, 3, 2)
        self.register_buffer("last_state", torch.zeros(1, 4))

    def forward(self, x):
        self.past_state = torch.cat([self.past_state[:, 1:], x[:, None, :2]], 1)
        action = self.body(self.past_state.flatten(1)) + self.encoder(x)
        self.last_state.mul_(0.5).add_(action)
        return self.last_state.clone()


class Scratch(Net):
    def forward(self, x):
        self.mean[:4] = x[0, 2:6]
        return self.body(self.mean[None] + x)


@pytest.mark.parametrize("make", [Remembering, Scratch])
def test_a_buffer_is_a_state_if_a_later_call_reads_it(make, tmp_path, load, observations, assert_plays):
    module = seeded(make())
    policy, _ = load(save(copy.deepcopy(module), "script", tmp_path / "f"))
    assert_plays(policy, observations(6), outputs(module, observations(6)))
    assert policy.state_size == (8 if make is Remembering else 0)


class Newest(Net):
    def forward(self, x):
        return self.body(x[:, -6:])


class Shifted(Net):
    def forward(self, x):
        return self.body(x[:, 3:])


class Oldest(Net):
    def forward(self, x):
        return self.body(x[:, 1:7])


class Commanded(Net):
    def forward(self, obs, command):
        return self.body(torch.cat([command, obs], 1))


def test_the_inputs_size_is_the_traced_one_or_is_asked_for(tmp_path, load, observations, assert_plays):
    module, rows = seeded(Newest()), observations(30)
    traced, _ = load(save(module, "trace", tmp_path / "f", torch.zeros(64, 30)))
    with pytest.raises(InputError, match=r"does not store the size of its input.*--input-sizes"):
        load(save(module, "script", tmp_path / "f"))
    for policy in (traced, load(tmp_path / "f", input_sizes="30")[0]):
        assert_plays(policy, rows, outputs(module, rows))
    with pytest.raises(InputError, match="takes 6 values, and is given 4"):
        load(tmp_path / "f", input_sizes=4)


@pytest.mark.parametrize(("make", "width"), [(Shifted, 9), (Oldest, 7)])
def test_a_size_that_no_weight_has_is_found(make, width, tmp_path, load, observations, assert_plays):
    module = seeded(make())
    policy, told = load(save(module, "script", tmp_path / "f"))
    assert_plays(policy, observations(width), outputs(module, observations(width)))
    assert ("reads no later ones" in told) == (make is Oldest)


def test_several_arguments_are_named_inputs(tmp_path, load, observations):
    module, rows = seeded(Commanded()), observations(6)
    traced, _ = load(save(module, "trace", tmp_path / "f", torch.zeros(1, 4), torch.zeros(1, 2)))
    with pytest.raises(InputError, match="does not store the size of command"):
        load(save(module, "script", tmp_path / "f"))
    for policy in (traced, load(tmp_path / "f", input_sizes=[4, 2])[0]):
        expected = module.body(torch.from_numpy(rows)).detach()
        np.testing.assert_allclose(policy.act({"obs": rows[:, 2:], "command": rows[:, :2]}), expected, atol=1e-4)


class Named(Net):
    def forward(self, x):
        return {"value": self.encoder(x), "actions": self.body(x)}


def test_the_action_of_a_dict_is_found_by_its_key(tmp_path, load, observations, assert_plays):
    module = seeded(Named())
    policy, told = load(save(module, "script", tmp_path / "f"))
    assert_plays(policy, observations(6), outputs(module.body, observations(6)))
    assert "the action is actions" in told


@pytest.mark.parametrize("form", ["script", "onnx"])
def test_a_final_softmax_is_assumed_to_be_a_choice_or_is_kept(form, tmp_path, load, observations, assert_plays):
    module = seeded(nn.Sequential(nn.Linear(5, 12), nn.Softmax(-1)))
    policy, told = load(save(module, form, tmp_path / "f"))
    assert_plays(policy, observations(5), outputs(module, observations(5)).argmax(1))
    assert "Assumed: It ends in a softmax" in told
    policy, told = load(tmp_path / "f", head="none")
    assert_plays(policy, observations(5), outputs(module, observations(5)))
    assert "Assumed" not in told
