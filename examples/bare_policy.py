"""A Longrein policy with NumPy and safetensors alone: feed-forward, with no history and continuous inputs and actions.

act = load("cheetah.safetensors")
action = act(observation)  # a flat array; the parts of a dict are joined in the order that `longrein inspect` shows
"""

import json

import numpy as np
from safetensors import safe_open

ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def load(path):
    with safe_open(path, "numpy") as file:
        about = json.loads(file.metadata()["longrein_policy"].partition(" ")[2])
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    head, layers, normalizer = about["head"], about["layers"], about["normalizer"]
    is_plain = all(
        layer["kind"] == "dense" or (layer.get("function") in ACTIVATIONS and layer["parameter"] in (None, 1))
        for layer in layers
    )
    is_continuous = (
        head["kind"] == "box" and "float" in head["dtype"] and not any(i["categories"] for i in about["inputs"])
    )
    if about["format_version"] > 3 or about.get("history", 1) > 1 or not is_plain or not is_continuous:
        raise ValueError(f"{path} needs longrein.load_policy.")
    low, high = arrays["head.low"], arrays["head.high"]
    is_scaled = np.isfinite(high - low) & (head["squash"] != "clip")
    start, span = np.where(is_scaled, low, -1), np.where(is_scaled, high - low, 2)

    def act(observation):
        x = np.asarray(observation, np.float32)
        if not np.isfinite(x).all():
            raise ValueError("The observation holds NaN or infinity.")
        if normalizer:
            limit = normalizer["clip"] or np.inf
            x = np.clip((x - arrays["normalizer.mean"]) / arrays["normalizer.std"], -limit, limit)
        for index, layer in enumerate(layers):
            if layer["kind"] == "dense":
                x = x @ arrays[f"layers.{index}.weight"] + arrays[f"layers.{index}.bias"]
            else:
                x = ACTIVATIONS[layer["function"]](x)
        x = (np.tanh(x) if head["squash"] == "tanh" else x).reshape(low.shape)
        return np.clip(start + span * (x + 1) / 2, low, high)

    return act
