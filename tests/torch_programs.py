"""Saving torch modules with torch's own exporters, and running them."""

import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")
FORMS = ["script", "trace", "onnx"]


def seeded(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and "_state" not in name and "range" not in name:
            tensor.uniform_(0.5, 2) if "std" in name or "var" in name else tensor.normal_(std=0.5)
    return module.eval()


def save(module, form, file, *example, **options):
    example = example or (torch.zeros(1, 5),)
    with warnings.catch_warnings(action="ignore"):
        if form == "onnx":
            torch.onnx.export(module, example, file, **{"dynamo": False, "opset_version": 12, **options})
        else:
            (
                torch.jit.script(module) if form == "script" else torch.jit.trace(module, example, check_trace=False)
            ).save(file)
    return file


def outputs(module, rows):
    with torch.no_grad():
        return np.array([module(torch.tensor(row[None]))[0].numpy().copy() for row in rows])
