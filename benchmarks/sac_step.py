"""A step of SAC at the settings of `train.py sac`, beside the time that its matrix products alone take.

python benchmarks/sac_step.py --group 8

The products are read from the update itself. Each is timed in a compiled loop, with and without XLA's YNNPACK kernels,
and the faster counts. It needs a quiet machine, and exits 1 unless the products are four fifths of the step.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import jax
import jax.extend
import numpy as np
from train import SETTINGS

from longrein_training.configure.resolve import resolve
from longrein_training.configure.text import read_assignments
from longrein_training.envs.interface import EnvRequest
from longrein_training.trainer import Training

REPEATS, ROUNDS = 40, 9


def products(jaxpr: Any) -> Iterator[tuple[Any, ...]]:
    """List the shapes and the contracted axes of each matrix product."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield *(operand.aval.shape for operand in equation.invars), equation.params["dimension_numbers"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner)


def repeated(left: Any, right: Any, axes: Any, options: dict[str, Any]) -> Callable[[], object]:
    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        def step(_: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            a = state[0].at[0, 0].set(state[1][0, 0] * 0 + 1)  # So that no product can be left out.
            return a, jax.lax.dot_general(a, b, axes)

        return jax.lax.fori_loop(1, REPEATS, step, (a, jax.lax.dot_general(a, b, axes)))[1]

    compiled, operands = jax.jit(multiply, compiler_options=options), (jax.numpy.ones(left), jax.numpy.ones(right))
    return lambda: compiled(*operands).block_until_ready()


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start) / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", type=int, default=1, choices=[1, 8], help="Steps, and then as many updates.")
    group = parser.parse_args().group
    given = read_assignments(f"env=HalfCheetah-v5 algo=sac preset=none sac.rollout={group} {SETTINGS['sac']}".split())
    training = Training(EnvRequest(resolve(given), 2), {}, lambda note: None)
    while training.steps < 1010:
        training.step()
    engine, lr = training.engine, np.float32(3e-4)
    (batch,) = engine.algorithm.collect(engine.state, engine.collector, np.random.default_rng(0))
    counts = Counter(products(jax.make_jaxpr(engine.algorithm.update)(engine.state, batch, lr).jaxpr))

    def updates() -> None:
        for _ in range(REPEATS // group):
            engine.state, _ = jax.block_until_ready(engine.update(engine.state, batch, lr))

    calls: dict[Any, Any] = {"step": lambda: [training.step() for _ in range(REPEATS // group)], "update": updates}
    for product in counts:
        calls[product, True] = repeated(*product, {})
        calls[product, False] = repeated(*product, {"xla_cpu_experimental_ynn_fusion_type": ""})
    rounds = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    taken = {name: median(one[name] for one in rounds) for name in calls}
    floor = sum(count * min(taken[product, True], taken[product, False]) for product, count in counts.items())
    print(f"A step takes {taken['step']:.2f} ms, and its update {taken['update']:.2f} ms.")
    print(f"Its {counts.total()} matrix products take {floor:.2f} ms: {floor / taken['step']:.0%} of the step.")
    sys.exit(floor < 0.8 * taken["step"])


if __name__ == "__main__":
    main()
