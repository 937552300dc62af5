"""The time of one action: NumPy beside Stable-Baselines3, and exported C beside ONNX Runtime on one thread.

Each pair is timed in turns, in CPU time, and its ratio is the median over the turns.
"""

import ctypes
import shutil
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from gymnasium.spaces import Box
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from targets import at_least, exit_on_a_miss
from torch import nn

import longrein
from longrein_training.envs.kinds import make_env

CALLS, TURNS = 200, 25
NETWORKS = {
    "17-64-64-6, tanh": (17, 6, {"net_arch": [64, 64], "activation_fn": nn.Tanh}),
    "48-512-256-128-12, ELU": (48, 12, {"net_arch": [512, 256, 128], "activation_fn": nn.ELU}),
}
BUILDS = ["gcc -O2", "gcc -O2 -march=native", "clang -O2", "clang -O2 -march=native"]


def compare(name: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> float:
    turns = [
        [timeit.timeit(call, timer=time.thread_time, number=CALLS) for call in (ours, theirs)] for _ in range(TURNS)
    ]
    micros = np.array(turns) * 1e6 / CALLS
    our_time, their_time = np.median(micros, 0)
    ratio = np.median(micros[:, 1] / micros[:, 0])
    print(f"  {name:<26}{our_time:6.1f} µs   {peer:<14}{their_time:6.1f} µs   {ratio:4.1f} times as fast")
    return ratio


def save_model(folder: Path, inputs: int, actions: int, network: dict[str, Any]) -> PPO:
    env = make_env("Pendulum-v1", {})  # Only its spaces are used.
    env.observation_space, env.action_space = Box(-np.inf, np.inf, (inputs,)), Box(-1, 1, (actions,))
    envs = VecNormalize(make_vec_env(lambda: env))
    model = PPO("MlpPolicy", envs, policy_kwargs=network, device="cpu", seed=0)
    model.save(folder / "model.zip")
    envs.save(str(folder / "vecnormalize.pkl"))
    return model


def onnx_step(file: Path, observation: np.ndarray, action: np.ndarray) -> Callable[[], object]:
    """ONNX Runtime's quickest call from Python: its input and output are bound once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    binding = session.io_binding()
    binding.bind_cpu_input("observation", observation[None])
    binding.bind_output("action", "cpu", 0, np.float32, (1, len(action)), action.ctypes.data)
    return lambda: session.run_with_iobinding(binding)


def c_step(file: Path, build: str, observation: np.ndarray, action: np.ndarray) -> Callable[[], object]:
    """Also called from Python, through ctypes."""
    library = file.with_name(f"{build}.so")
    subprocess.run([*build.split(), "-std=c99", "-shared", "-fPIC", file, "-lm", "-o", library], check=True)
    step = ctypes.CDLL(str(library)).policy_step
    arguments = ctypes.create_string_buffer(1), *(ctypes.c_void_p(array.ctypes.data) for array in (observation, action))
    return lambda: step(*arguments)


def measure(folder: Path, inputs: int, actions: int, network: dict[str, Any]) -> None:
    model, observation = save_model(folder, inputs, actions, network), np.random.default_rng(0).random(inputs, "f")
    policy = longrein.export(folder / "model.zip", folder / "policy.safetensors")
    # Ours includes the normaliser and the checks on the input; the peer's is `predict` alone.
    predict = partial(model.predict, observation, deterministic=True)
    ratio = compare("act", partial(policy.act, observation), "predict", predict)
    is_small = network["net_arch"] == [64, 64]
    if is_small:
        at_least("Times as fast as predict", ratio, 5)

    for name in ("policy.onnx", "policy.c"):
        longrein.export(folder / "policy.safetensors", folder / name)
    for build in BUILDS:
        if not shutil.which(build.split()[0]):
            continue
        ours, theirs = np.zeros((2, actions), np.float32)
        step = c_step(folder / "policy.c", build, observation, ours)
        ratio = compare(build, step, "ONNX Runtime", onnx_step(folder / "policy.onnx", observation, theirs))
        at_least(f"{build}, times as fast as ONNX Runtime", ratio, 3 if is_small else 1)
        np.testing.assert_allclose([ours, theirs], [policy.act(observation)] * 2, atol=1e-5)


def main() -> None:
    for name, sizes in NETWORKS.items():
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), *sizes)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
