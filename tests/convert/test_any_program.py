"""Random programs, with branches, views and writes in place, act in Longrein as they do in torch."""

import importlib.util

import numpy as np
import pytest

from torch_programs import FORMS, outputs, save, seeded, torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
WIDTH = 6
# Each gives WIDTH values. a and b are earlier results, c is a constant, k a count, and dense a new layer.
EXPRESSIONS = """
    {dense}({a})
    torch.tanh({dense}({a}))
    functional.elu({a})
    functional.silu({a})
    functional.gelu({a} * 0.5)
    functional.layer_norm({dense}({a}), [6])
    functional.normalize({a} + {c}, dim=1)
    functional.hardswish({a})
    functional.pad({a}[:, {k}:], [{k}, 0], value=0.5)
    {a} + {b}
    1 - {a} - 0.5 * {b}
    {a} * torch.sigmoid({b})
    {a} / (1 + {b}.abs())
    torch.min({a}, {b})
    torch.max({a}, {c})
    {a}.clamp(-0.5, 2.0) * {c} + {c}
    (({a} - {c}) / 0.3).clamp(-1.5, 1.5)
    {a} * self.mask
    {a}[:, self.order]
    {a}.flip(1)
    torch.cat([{a}[:, {k}:], {b}[:, :{k}] * 2], 1)
    torch.cat([{a}[:, :{k}], torch.ones_like({b}[:, {k}:])], 1)
    torch.stack({a}.chunk(2, 1), 2).flatten(1)
    {a}.reshape(-1, 2, 3).transpose(1, 2).reshape(-1, 6)
    self.small({a}.reshape(-1, 3, 2)).flatten(1)
    torch.softmax({a}.reshape(-1, 2, 3), 1).flatten(1)
    torch.bmm(torch.tanh({a}).reshape(-1, 3, 2), {b}[:, :4].reshape(-1, 2, 2)).flatten(1)
    {a} - {b}.mean(1, keepdim=True)
    {a} + {b}.max(1, keepdim=True)[0]
    torch.cos({a}) + torch.exp(-{b}.pow(2))
""".strip().split("\n")
# These change a tensor that has other names, or that later lines may read.
WRITES = ["{a}[:, :{k}] *= 0.25", "{a}[:, {k}:] = {b}[:, {k}:] + 1", "{a}[:, {k}] = 0.5", "{a}.clamp_(-1.0, 1.0)"]
VIEWS = ["{a}.view(-1, 6)", "{a}.detach()", "{a}.clone()", "{a}.contiguous()", "{a}[:, :]", "{a}.float()"]
MEMORIES = [
    "self.past_state[:] = 0.5 * self.past_state + torch.tanh({a})",
    "self.gru_state[:] = self.gru({a}, self.gru_state)",
]
SOURCE = """
import torch
from torch import nn
from torch.nn import functional

class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.gru = nn.Linear(2, 2), nn.GRUCell(6, 6)
        self.dense = nn.ModuleList(nn.Linear(6, 6) for _ in range(16))
        self.register_buffer("constants", torch.zeros(4, 6))
        self.register_buffer("mask", torch.tensor([1, 0, 1, 1, 0, 1]))
        self.register_buffer("order", torch.tensor([5, 0, 0, 2, 4, 1]))
        self.register_buffer("past_state", torch.zeros(1, 6))
        self.register_buffer("gru_state", torch.zeros(1, 6))

    def forward(self, v0):
        {}
"""


def random_program(rng, form):
    names, lines = ["v0"], []
    for step in range(rng.integers(3, 12)):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        parts = {"a": a, "b": b, "c": f"self.constants[{rng.integers(4)}]", "k": rng.integers(1, WIDTH)}
        kind = rng.choice(["expression", "write", "view", "memory"], p=[0.65, 0.15, 0.1, 0.1])
        if kind == "write" and (form != "onnx" or step == 0):  # torch's ONNX exporter loses a write through a view.
            lines.append(rng.choice(WRITES).format(**parts))
        elif kind == "memory" and form == "script":
            lines.append(rng.choice(MEMORIES).format(**parts))
            names.append(lines[-1].partition("[")[0])
        else:
            names.append(f"v{step + 1}")
            value = rng.choice(VIEWS if kind == "view" else EXPRESSIONS).strip()
            lines.append(f"{names[-1]} = {value.format(dense=f'self.dense[{step}]', **parts)}")
    ending = rng.choice(["{}", "torch.tanh({}) * 2", "({})[:, self.order].clamp(min=-1.0)"])
    return [*lines, "return " + ending.format(f"self.dense[15]({names[-1]}) + {rng.choice(names)} + 0.1 * v0")]


def check_program(seed, form, folder, load):
    rng = np.random.default_rng(seed)
    lines, file = random_program(rng, form), folder / f"program_{form}_{seed}.py"
    file.write_text(SOURCE.format("\n        ".join(lines)))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(code := importlib.util.module_from_spec(spec))
    module, rows = seeded(code.Program()), rng.standard_normal((8, WIDTH), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        save(module, form, folder / "f", torch.ones(1, WIDTH), opset_version=int(rng.choice([14, 17])))
    policy, state = load(folder / "f")[0], None
    for row, expected in zip(rows, outputs(module, rows), strict=True):
        action, state = policy.step(row, state)
        np.testing.assert_allclose(action, expected, rtol=2e-4, atol=2e-4, err_msg="\n".join(lines))


@pytest.mark.parametrize("form", FORMS)
def test_any_program_acts_as_in_torch(form, tmp_path, load):
    for seed in range(12):
        check_program(seed, form, tmp_path, load)
