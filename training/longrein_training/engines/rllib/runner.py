"""Extends RLlib's env runner. Each rollout's request holds all that it needs, so a restarted runner can go on.

RLlib's MeanStdFilter counts the shared statistics again for each runner, and drifts. Here runners only apply the
statistics. Their episodes hold raw observations, which the engine counts once.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_policy.inputs import Normalizer
from longrein_training import process
from longrein_training.engines.rllib.envs import Tally
from longrein_training.health import watchdog
from longrein_training.streams import Stream, stream


class SampleRequest(NamedTuple):
    weights: Mapping[str, Any]
    normalizer: Normalizer
    rollout: int
    seed: int
    steps: int  # The trial's steps so far. With its seed, they give the random streams.
    hang_seconds: float | None
    env_states: Mapping[int, Mapping[str, Array]]  # By slot, for a runner that has just started.


class Sampled(NamedTuple):
    episodes: list[Any]  # RLlib's episodes, which may begin or end in mid-episode.
    tallies: list[tuple[int, Tally]]  # With each environment's slot.

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    def join(self, other: "Sampled") -> "Sampled":
        return Sampled(self.episodes + other.episodes, self.tallies + other.tallies)


class _Normalize(ConnectorV2):
    def __init__(self, runner: "Runner") -> None:
        super().__init__()
        self._runner = runner

    def __call__(self, *, batch: dict[str, Any], episodes: list[Any], **_: Any) -> dict[str, Any]:
        for episode in episodes:
            if episode.is_reset:
                norm_obs = self._runner.normalizer(episode.get_observations(-1))
                self.add_batch_item(batch, Columns.OBS, norm_obs, episode)
        return batch


class Runner(SingleAgentEnvRunner):
    normalizer: Normalizer

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        config = config.copy(copy_frozen=False).debugging(seed=None)
        config.env_runners(env_to_module_connector=lambda *_: _Normalize(self))
        super().__init__(config=config, **kwargs)
        self._is_seeded = False

    def collect(self, request: SampleRequest) -> Sampled | LongreinError:
        """Sample a rollout. An error is returned, or else RLlib would restart the runner and meet it again for ever."""
        watchdog.start(request.hang_seconds)
        seeds = stream(request.seed, Stream.RESETS, request.steps, self.worker_index).integers(2**31, size=2).tolist()
        torch.manual_seed(seeds[0])  # RLlib's modules draw from torch's global generator.
        process.seed_global_generators(seeds[0])
        self.module.set_state(request.weights)
        self.normalizer = request.normalizer
        first_slot = max(self.worker_index - 1, 0) * self.num_envs
        slots = range(first_slot, first_slot + self.num_envs)
        self.env.unwrapped.set_attr("slot", list(slots))
        try:
            if not self._is_seeded:
                self.env.unwrapped.call("restore", request.env_states)
                self.env.reset(seed=seeds[1])
                self._is_seeded = True
            episodes = self.sample(num_timesteps=request.rollout * self.num_envs)
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, LongreinError):
                cause = cause.__cause__ or cause.__context__
            return cause if isinstance(cause, LongreinError) else LongreinError(f"An env runner failed: {error!r}")
        self.get_metrics()  # The runner holds on to its episodes until this is called.
        return Sampled(episodes, list(zip(slots, self.env.unwrapped.call("drain"), strict=True)))
