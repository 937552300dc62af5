"""PPO on Playground's CartpoleBalance, beside the raw simulator and Brax's PPO, at equal settings.

python benchmarks/versus_brax.py

Each has one thread of a CPU. A rate is for each second of CPU time, and leaves out compiling.
"""

from functools import partial

import jax
from brax_curves import Report, configured, load, measure, with_brax, with_longrein

TASK, ENVS, ROLLOUT, MINIBATCHES, STRETCHES, ITERATIONS = "CartpoleBalance", 256, 32, 8, 6, 15
CHANGES = {
    "num_timesteps": ENVS * ROLLOUT * ITERATIONS * STRETCHES,
    "num_evals": STRETCHES + 1,
    "num_resets_per_eval": 0,
    "num_envs": ENVS,
    "unroll_length": ROLLOUT,
    "batch_size": ENVS // MINIBATCHES,
    "num_minibatches": MINIBATCHES,
    "num_updates_per_batch": 4,
    "network_factory": {"policy_hidden_layer_sizes": (64, 64), "value_hidden_layer_sizes": (64, 64)},
}


def simulate(report: Report) -> None:
    env = load(TASK, "jax")
    actions = jax.random.uniform(jax.random.PRNGKey(0), (ROLLOUT, ENVS, env.action_size), minval=-1)
    unroll = jax.jit(lambda first: jax.lax.scan(lambda s, a: (jax.vmap(env.step)(s, a), None), first, actions)[0])
    states = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(1), ENVS))
    for stretch in range(1, STRETCHES + 1):
        for _ in range(ITERATIONS):
            states = jax.block_until_ready(unroll(states))
        report(ENVS * ROLLOUT * ITERATIONS * stretch, lambda obs: actions[0])


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    arguments = TASK, configured(TASK, CHANGES), 0
    runs = {
        "Brax": partial(with_brax, *arguments),
        "Longrein, with Brax's objective": partial(with_longrein, *arguments),
        "Longrein, with its own": partial(with_longrein, *arguments, changes={"ppo.objective": "standard"}),
        "The simulator alone, the limit": simulate,
    }
    rates: dict[str, float] = {}
    for name, train in runs.items():
        _, rates[name] = measure(train)
        print(f"{name:32} {rates[name]:9,.0f} steps/s {rates[name] / rates['Brax']:6.2f}", flush=True)


if __name__ == "__main__":
    main()
