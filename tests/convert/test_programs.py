"""ONNX and TorchScript that torch's own exporters write, against the modules that they were made from."""

import shutil
import zipfile

import numpy as np
import pytest

from longrein import InputError
from longrein_policy.file import describe
from torch_programs import FORMS, outputs, save, seeded, torch

nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def every_activation():
    kinds = [nn.ELU(0.7), nn.ReLU(inplace=True), nn.SELU(), nn.CELU(0.5), nn.SiLU(), nn.Mish(), nn.GELU()]
    kinds += [nn.GELU("tanh"), nn.Softplus(2), nn.Softsign(), nn.LeakyReLU(0.2), nn.Hardtanh(-2.0, 2.0), nn.Tanh()]
    parts = [part for kind in kinds for part in (kind, nn.Linear(12, 12), nn.LayerNorm(12, 0.01))]
    module = seeded(nn.Sequential(nn.Flatten(), nn.Linear(5, 12), *parts, nn.Dropout(), nn.Linear(12, 2), nn.Sigmoid()))
    for layer in parts[1::3]:  # Near the identity, so that a fault in an early layer still shows at the end.
        layer.weight.data = layer.weight.data / 5 + torch.eye(12)
    for layer in parts[2::3]:
        layer.weight.data = layer.weight.data / 5 + 1
    return module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.critic = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4)), nn.Linear(5, 5)
        self.register_buffer("mean", torch.zeros(5))
        self.register_buffer("std", torch.ones(5))
        self.register_buffer("range", torch.tensor([5.0, 2.0]))
        self.register_buffer("order", torch.tensor([3, 0, 4, 1, 2]))


class Squashed(Net):
    def forward(self, x):
        mean, _ = self.body(torch.clamp((x - self.mean) / self.std, -5, 5)).chunk(2, -1)
        return 1 + self.range * torch.tanh(mean)


class Clipped(Net):
    def forward(self, x):
        return self.body(torch.cat([x[:, 2:] * 0.25, x[:, :2] - 1], 1))[:, 1:3].clamp(-1, 1) * self.range


class Reordered(Net):
    """It calls its children in another order than it holds them in."""

    def forward(self, x):
        return self.body(functional.elu(self.critic(x.index_select(1, self.order))))


class Discrete(Net):
    def forward(self, x):
        logits = self.body(x)
        return torch.softmax(logits - logits.logsumexp(-1, keepdim=True), -1).argmax(1)


def batch_normed():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 2))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [every_activation, Squashed, Clipped, Reordered, Discrete, batch_normed])
def test_the_policy_acts_as_the_module_does(make, form, tmp_path, load, observations, assert_plays):
    module = make() if make is every_activation else seeded(make())
    policy, _ = load(save(module, form, tmp_path / "f"))
    assert_plays(policy, observations(5), outputs(module, observations(5)))
    assert describe(policy)["format_version"] == 1  # A plain list of layers, however the exporter spells them.
    if make is Squashed:
        assert (policy.normalizer.clip, policy.head.squash, policy.head.high.tolist()) == (5, "tanh", [6, 3])
        np.testing.assert_array_equal(policy.normalizer.std, module.std)


def rsl_rl_model(memory):
    models, tensordict = pytest.importorskip("rsl_rl.models"), pytest.importorskip("tensordict")
    given = tensordict.TensorDict({"policy": torch.zeros(1, 5)}, [1]), {"actor": ["policy"]}, "actor", 2
    noise = {"class_name": "HeteroscedasticGaussianDistribution"}
    settings = {"hidden_dims": [6], "obs_normalization": True, "distribution_cfg": noise}
    return seeded(models.RNNModel(*given, **settings, rnn_type=memory, rnn_hidden_dim=4, rnn_num_layers=2))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_recurrent_exports_of_rsl_rl(memory, form, tmp_path, load, observations, assert_plays):
    model = rsl_rl_model(memory)
    if form == "script":  # It keeps its state in buffers, and the others take theirs as arguments.
        save(model.as_jit(), form, tmp_path / "f")
    else:
        module = model.as_onnx().eval()
        save(module, form, tmp_path / "f", *module.get_dummy_inputs(), opset_version=18)
    policy, _ = load(tmp_path / "f")
    assert_plays(policy, observations(5), outputs(model.as_jit(), observations(5)))
    assert [layer.kind for layer in policy.layers] == [memory, memory, "dense", "activation", "dense"]


class Tangent(Net):
    def forward(self, x):
        return self.body(torch.tan(x))


class Noisy(Net):
    def forward(self, x):
        return self.body(x + torch.randn_like(x))


class Forgetful(Net):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(5, 5)
        self.register_buffer("hidden_state", torch.zeros(1, 1, 5))

    def forward(self, x):
        return self.body(self.cell(x.unsqueeze(0), self.hidden_state)[0].squeeze(0))


class Started(Net):
    """This network has a buffer that does not start as zeros."""

    def forward(self, x):
        self.std[:] = self.std / 2 + x[0]
        return self.body(self.std[None])


class InPlaceUnseen(Net):
    def forward(self, x):
        x.unfold(1, 2, 2).mul_(2)
        return self.body(x)


class InPlaceUnknown(Net):
    def forward(self, x):
        x[:, :2].tan_()
        return self.body(x)


class Branching(Net):
    def forward(self, x):
        return self.body(x) if bool(x[0, 0] > 0) else -self.body(x)


REFUSED = [
    *((make, form, cause) for make, cause in [(Tangent, "[Tt]an\\b"), (Noisy, "[Rr]and")] for form in FORMS),
    *((Forgetful, form, "no memory") for form in FORMS),
    (Started, "script", "std is a state that is not stored as zeros"),
    (InPlaceUnseen, "script", "unfold"),
    (InPlaceUnknown, "script", "depends on tan"),
    (Branching, "script", "branches on a tensor"),
]


@pytest.mark.parametrize(("make", "form", "cause"), REFUSED)
def test_what_cannot_be_expressed_is_refused_by_name(make, form, cause, tmp_path, load):
    with pytest.raises(InputError, match=cause):
        load(save(seeded(make()), form, tmp_path / "f"))


class Deterministic(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, x):
        return self.policy(x, deterministic=True)


@pytest.mark.parametrize("form", ["trace", "onnx"])
@pytest.mark.parametrize("env", ["Pendulum-v1", "Acrobot-v1"])
def test_a_whole_policy_of_stable_baselines3(env, form, tmp_path, load, observations, assert_plays):
    """It also computes a value and a log probability, with operators that Longrein lacks."""
    model = pytest.importorskip("stable_baselines3").PPO("MlpPolicy", env, policy_kwargs={"net_arch": [8]})
    rows, module = observations(*model.observation_space.shape), seeded(model.policy)
    expected = model.predict(rows, deterministic=True)[0]
    save(Deterministic(module), form, tmp_path / "f", torch.from_numpy(rows[:1]), opset_version=17)
    assert_plays(load(tmp_path / "f", env=env)[0], rows, expected)


class WithCritic(Net):
    def forward(self, x):
        return self.critic(x), self.body(x)


@pytest.mark.parametrize("form", ["script", "onnx"])
def test_one_of_several_outputs_is_assumed_or_chosen(form, tmp_path, load):
    save(seeded(WithCritic()), form, tmp_path / "f", output_names=["value", "actions"])
    policy, told = load(tmp_path / "f")
    assert policy.head.width == (4 if form == "onnx" else 5)
    assert "--network" in told
    assert [load(tmp_path / "f", network=n)[0].head.width for n in (0, 1)] == [5, 4]


def test_the_environment_bounds_a_raw_output_or_makes_it_a_choice(tmp_path, load, observations, assert_plays):
    for env, takes, gives, head in [("Pendulum-v1", 3, 1, lambda y: y.clip(-2, 2)), ("CartPole-v1", 4, 2, None)]:
        module = seeded(nn.Linear(takes, gives))
        policy, _ = load(save(module, "onnx", tmp_path / "f", torch.zeros(1, takes)), env=env)
        raw = outputs(module, observations(takes))
        assert_plays(policy, observations(takes), head(raw) if head else raw.argmax(1))


def test_in_a_folder_an_export_counts_only_where_there_is_no_checkpoint(tmp_path, load):
    (tmp_path / "exported").mkdir()
    save(seeded(Squashed()), "script", tmp_path / "exported/policy_9.pt")
    assert load(tmp_path)[0].origin["tool"] == "TorchScript"
    torch.save({"actor_state_dict": rsl_rl_model("gru").state_dict()}, tmp_path / "model_1.pt")
    assert load(tmp_path, head="none")[0].origin["tool"] == "rsl_rl"


def rewritten(file, change):
    """Every member of the zip goes through `change`, with its name."""
    with zipfile.ZipFile(file) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in members.items():
            new.writestr(name, data)
    return file


def with_forward(tmp_path, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    code = f"class Linear(Module):\n  def forward(self, x):\n{body}".encode()
    file = save(nn.Linear(5, 2), "script", tmp_path / "f")
    return rewritten(file, lambda name, data: code if name.endswith(".py") else data)


def test_the_code_in_torchscript_never_runs(tmp_path, load):
    for line in ("__import__('os').mkdir({})", "open({}, 'w')", "x = torch.save(x, {})", "import os; os.mkdir({})"):
        with pytest.raises(InputError, match=r"its forward|depends on save"):
            load(with_forward(tmp_path, line.format(repr(str(tmp_path / "ran"))), "return x"))
    assert not (tmp_path / "ran").exists()


COSTLY = {
    "expressions": ["x = [x, x]"] * 60,
    "a tensor of more": ["x = torch.cat([x, x], 1)"] * 60,
    "far more than": ["x = torch.expand(self.bias, [500000, 2])", *["x = torch.add(x, 1)"] * 1000],
    "steps": ["x = torch.tanh(x)"] * 2000,
    "RecursionError": ["x = (self).forward(x, )"],
    "cannot be read": ["x = " + "-" * 50_000 + "1"],
    "bytes of code": ["pass"] * 50_000,
}


@pytest.mark.parametrize("cause", COSTLY)
def test_costly_code_is_refused_under_a_cap(cause, tmp_path, assert_refused_cheaply):
    assert_refused_cheaply(with_forward(tmp_path, *COSTLY[cause], "return x"), cause)


def test_damaged_onnx_gives_a_policy_or_our_error(tmp_path, assert_survives_mutation):
    module = rsl_rl_model("lstm").as_onnx().eval()
    assert_survives_mutation(save(module, "onnx", tmp_path / "f", *module.get_dummy_inputs(), opset_version=13))


@pytest.mark.parametrize("member", ["data.pkl", "rnn_model.py"])
def test_damaged_torchscript_gives_a_policy_or_our_error(member, tmp_path, assert_survives_mutation):
    """The damage is done inside the zip, whose checksums would otherwise catch it all."""
    whole = save(rsl_rl_model("gru").as_jit(), "script", tmp_path / "whole")
    shutil.unpack_archive(whole, tmp_path / "parts", "zip")
    part = next((tmp_path / "parts").rglob(member))

    def repacked():
        shutil.copy(whole, tmp_path / "f")
        return rewritten(tmp_path / "f", lambda name, data: part.read_bytes() if name.endswith(member) else data)

    assert_survives_mutation(part, repacked, rounds=60)


@pytest.mark.parametrize("form", ["trace", "onnx"])
def test_the_normalizer_option_leaves_a_batch_norm_on_the_input_in_place(
    form, tmp_path, load, observations, assert_plays
):
    module = seeded(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 2)))
    module[0].weight.data.abs_()
    file = save(module, form, tmp_path / "actor")
    np.savez(tmp_path / "statistics.npz", mean=np.zeros(5), var=np.ones(5))
    with pytest.raises(InputError, match="scales the input itself"):
        load(file, normalizer=str(tmp_path / "statistics.npz"))
    policy, told = load(file, normalizer="none")
    assert_plays(policy, observations(5), outputs(module, observations(5)))
    assert "own scaling of its input stays" in told
