"""Counts the bytes that an iteration copies to and from the devices. Run it as a script, with two virtual devices.

On a CPU, JAX's transfer guard sees copies to a device, but none from it: NumPy reads such an array in place. An array
that lies on two devices cannot be read so, and always passes through `_value`, where it is counted.
"""

import json
import math
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.array import ArrayImpl

import toy_mjx
from longrein_experiments.console import chatter_to
from trainers import trainer


class Stormy(toy_mjx.Counter):
    """This MJX task ends episodes, diverges, pays rare huge rewards and gives outlying observations, all at random."""

    def step(self, state, action):
        state = super().step(state, action)
        ends, diverges, prize, outlier = jax.random.uniform(
            jax.random.fold_in(state.info["key"], state.info["age"]), (4,)
        )
        reward = jnp.select([diverges < 0.01, prize < 0.01], [jnp.nan, 100.0 ** state.info["age"].clip(max=9)], 1)
        obs = state.obs.at[2].set(jnp.where(outlier < 0.01, 1e9, action[0]))
        return state.replace(obs=obs, reward=reward, done=jnp.float32(ends < 0.2))


def copies_in(call):
    """Give the bytes that go to the devices, and those that come back."""
    fetched, read = [], ArrayImpl._value.fget

    def counted(array):
        if array._npy_value is None:  # JAX keeps what it has fetched.
            fetched.append(array.nbytes)
        array._npy_value = read(array)
        return array._npy_value

    with tempfile.TemporaryDirectory() as folder:
        ArrayImpl._value = property(counted)
        with chatter_to(Path(folder, "log")), jax.transfer_guard_host_to_device("log_explicit"):
            call()
        ArrayImpl._value = property(read)
        logged = Path(folder, "log").read_text()
    # Each copy is logged once for each device. One whose array is not named could have any size.
    sent = [re.search(r"ShapedArray\((\w+)\[([\d,]*)", line) for line in logged.splitlines() if "-to-device" in line]
    return sum(map(_bytes_of, sent)) / 2, sum(fetched)


def _bytes_of(found):
    if not found:
        return math.inf
    return np.dtype(found[1]).itemsize * math.prod(map(int, filter(None, found[2].split(","))))


if __name__ == "__main__":
    for text in sys.argv[1:]:
        running = trainer(f"{text} resources.gpus=2")
        for _ in range(2):
            diverged = running.step()["diverged"]
        sent, fetched = copies_in(running.step)
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(running.engine.state.actor.params))
        new = running.progress()["diverged"] - diverged
        print(json.dumps({"sent": sent, "fetched": fetched, "weights": weights, "diverged": new}))
