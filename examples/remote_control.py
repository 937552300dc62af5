"""Drive a MuJoCo robot in real time with a served policy, and count the missed deadlines.

longrein train env=Hopper-v5 --out runs/hopper
longrein serve runs/hopper
python examples/remote_control.py http://127.0.0.1:8000 --env Hopper-v5
"""

import time

import click
import gymnasium
import numpy as np

import longrein


def drive(client: longrein.Client, env: gymnasium.Env, seconds: float) -> str:
    """An action is due one control period after its observation. After a late one, the schedule starts anew."""
    period = env.unwrapped.dt
    observation, _ = env.reset(seed=0)
    state, latencies, missed, reward_sum = None, [], 0, 0.0
    deadline = time.perf_counter() + period
    for _ in range(max(1, round(seconds / period))):
        asked = time.perf_counter()
        action, state = client.step(observation, state)
        answered = time.perf_counter()
        latencies.append(answered - asked)
        missed += answered > deadline

        observation, reward, terminated, truncated, _ = env.step(action)
        reward_sum += reward
        if terminated or truncated:
            (observation, _), state = env.reset(), None
        time.sleep(max(0, deadline - time.perf_counter()))
        deadline = max(deadline, answered) + period

    median, p99 = np.percentile(latencies, [50, 99]) * 1000
    return (
        f"{len(latencies)} steps at {1 / period:g} Hz, {missed} missed deadlines. "
        f"Round trip: median {median:.2f} ms, p99 {p99:.2f} ms. Reward: {reward_sum:.0f}."
    )


@click.command(help=__doc__.partition("\n")[0])
@click.argument("url")
@click.option("--env", "env_id", required=True, help="The Gymnasium MuJoCo environment that the policy was trained on.")
@click.option("--name", help="The policy, if the server has several.")
@click.option("--seconds", default=10.0, show_default=True)
def main(url: str, env_id: str, name: str | None, seconds: float) -> None:
    try:
        with longrein.Client(url, name) as client, gymnasium.make(env_id) as env:
            if not hasattr(env.unwrapped, "dt"):
                raise click.UsageError(f"{env_id} has no control period. Choose a MuJoCo robot.")
            click.echo(drive(client, env, seconds))
    except (longrein.LongreinError, gymnasium.error.Error) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
