"""Steps many simulations of a MujocoTask for training, under the health rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs.interface import SavedShard, Step, chosen_envs
from longrein_training.envs.mujoco.noise import half_widths
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.own_state.plain_data import GENERATORS
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import DivergedEpisode, is_finite, may_skip, not_finite, raised
from longrein_training.metrics import MetricLog, Totals, success_in, totals_of
from longrein_training.streams import Stream, of_shard, set_apart, stream


class MujocoEnvs:
    def __init__(
        self,
        task: MujocoTask,
        inputs: Sequence[Input],
        count: int,
        seed: int,
        threads: int,
        skip_errors: bool,
        twin: Callable[[], OwnState] | None = None,
        first_slot: int = 0,
        shards: int = 1,
    ) -> None:
        process.stop_mujoco_timers()
        self._slots, self._shards = range(first_slot, first_slot + count), shards
        self.task, self._inputs, self._seed, self._skip_errors = task, inputs, seed, skip_errors
        self._runner = TaskRunner(task, count, threads, training=True)
        self.sim = self._runner.sim
        self._own, self._twin = OwnState(task), twin
        self.sim.make_rng = lambda: self._stream(Stream.TASK_STEPS, self.sim.steps)
        with self._own.reverted_afterwards():  # It draws as the first real step will, to know what that sets up.
            self._set_generators_apart()
            self._runner.dry_run(self._stream(Stream.RESETS, 0))
            self._own.note_setup(self.sim.arrays())
        noise = half_widths(task, inputs)
        is_noisy = np.repeat([group in noise for group in inputs], [group.size for group in inputs])
        self._noisy_columns = np.flatnonzero(is_noisy)
        self._noise = np.concatenate([[], *map(np.ravel, noise.values())]).astype(np.float32)
        # The cause, for each episode whose reset went wrong. Its observation is zero, and its first step diverges.
        self._bad_starts: dict[int, str] = {}
        # To tell how an episode diverged: this rollout's actions, and the state that each episode took them from.
        self._actions: list[Array] = []
        self._origins: dict[str, Array] = {}
        self._lengths = np.zeros(count, np.int64)
        self._resets, self._has_raised = 0, False
        self._metrics, self._no_success = MetricLog(), np.full(count, np.nan)

    def reset(self) -> Array:
        self._actions.clear()
        self._own.renew_setup(self.sim.arrays())
        self._set_generators_apart()
        self._obs = self._start_episodes(np.arange(self.sim.nsim))
        return self._with_noise(self._obs)[0]

    def step(self, actions: Array) -> Step:
        if not self._actions:
            self._set_generators_apart()  # In each rollout, as a resume may have copied one shard's to several.
            self._origins = {name: array.copy() for name, array in self.sim.arrays().items()}
        self._actions.append(actions)
        self._lengths += 1
        next_obs, reward, terminated, metrics, causes = self._advance(actions)
        self.sim.steps += self.sim.nsim * self._shards
        done, diverged = terminated | self._runner.truncated | (self._lengths >= self.task.max_steps), {}
        ended = np.array([index for index in np.flatnonzero(done).tolist() if index not in causes], int)
        if causes:
            diverged = {index: self._episode(index, cause) for index, cause in sorted(causes.items())}
            ids = list(diverged)
            next_obs[ids], reward[ids], terminated[ids], done[ids] = self._obs[ids], 0, False, True
            is_diverged = np.isin(np.arange(len(done)), ids)
            metrics = {name: np.where(is_diverged, np.nan, values) for name, values in metrics.items()}
        self._metrics.add_batch(metrics, len(done))
        self._obs, success = next_obs, self._no_success
        if done.any():
            if (reported := success_in(metrics)) is not None:
                success = np.full(len(done), reported, np.float64)
            self._runner.end_episodes(ended)
            self._obs = np.where(done[:, None], self._start_episodes(np.flatnonzero(done)), next_obs)
        next_obs, obs = self._with_noise(next_obs, self._obs)
        return Step(next_obs, reward, terminated, done, success, obs, diverged)

    def take_metrics(self) -> Totals:
        self._actions.clear()  # A checkpoint may follow, and a resumed run would not have these.
        return totals_of(self._metrics.take())

    def save(self, quick: bool = False) -> dict[str, Array]:
        if not quick:
            self._runner.model_watch.check()
        arrays, counts = self.sim.arrays(), {"ages": self._lengths, "resets": np.array(self._resets)}
        own = self._own.save(arrays, quick)
        return arrays | self.sim.model_defaults() | counts | ({"own": own} if own.size else {})

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        self.sim.steps, self._resets = steps, int(saved.get("resets", 0))
        fits = "state" in saved and self.sim.restore(saved)  # Another kind of environment saves none.
        is_whole = "own" not in saved or self._own.restore(saved["own"], self._twin, self.sim.arrays())
        if not (fits and is_whole):
            return dict(enumerate(self.reset()))
        self._lengths = saved["ages"].copy()
        self._actions.clear()
        self._bad_starts = {}
        self._obs = self._first_obs(np.arange(self.sim.nsim))
        return {}

    def regroup(self, saved: Sequence[SavedShard]) -> dict[str, Array]:
        if "state" not in saved[0].arrays:
            return {}
        choose = partial(chosen_envs, saved, self._slots)
        # A task may have randomised or read a field in only some of the shards so far.
        shared = {name: array for shard in saved for name, array in shard.arrays.items() if "default/" in name}
        names = {name for shard in saved for name in shard.arrays} - {"own", "resets", *shared}
        arrays = {name: choose([_per_simulation(name, shard, saved) for shard in saved]) for name in sorted(names)}
        own_states = [shard.arrays.get("own", np.zeros(0, np.uint8)) for shard in saved]
        resets = max(int(shard.arrays.get("resets", 0)) for shard in saved)
        own = self._own.regroup(own_states, len(saved[0].slots), choose)
        return arrays | shared | {"own": own, "resets": np.array(resets)}

    def close(self) -> None:
        """End the simulations' threads, by dropping every reference to the batch and its arrays."""
        if self.sim.nthread > 1:
            self.sim.__dict__.clear()

    def _stream(self, purpose: Stream, counter: int) -> np.random.Generator:
        return stream(self._seed, purpose, counter, *of_shard(self._slots))

    def _set_generators_apart(self) -> None:
        if self._slots.start:
            for part in self._own.objects:
                if isinstance(part, GENERATORS):
                    set_apart(part, self._slots)

    def _advance(self, actions: Array) -> tuple[Array, Array, Array, Mapping[str, Array], dict[int, str]]:
        """Step, and return observations, rewards, `terminated`, metrics, and why any simulation diverged."""
        causes, self._bad_starts, self._has_raised = self._bad_starts, {}, False
        try:
            reward, terminated, metrics = self._runner.advance(actions)
            next_obs = self._observe()
        except Exception as error:
            if not (self._skip_errors and may_skip(error)):
                raise
            self._has_raised = True
            count = self.sim.nsim  # The task steps all at once, so each has taken only a part of the step.
            causes = dict.fromkeys(range(count), raised(error))
            return self._obs.copy(), np.zeros(count), np.zeros(count, bool), {}, causes
        if not (is_finite(next_obs) and is_finite(reward)):
            found = (not_finite(self._inputs, *row) for row in zip(next_obs, reward, strict=True))
            causes = {index: cause for index, cause in enumerate(found) if cause} | causes
        return next_obs, reward, terminated, metrics, causes | self._runner.unstable

    def _episode(self, index: int, cause: str) -> DivergedEpisode:
        length = int(self._lengths[index])
        actions = np.array([step[index] for step in self._actions[-length:]])
        state = {name: array[index].copy() for name, array in self._origins.items()}
        return DivergedEpisode(cause, length, actions, state=state, ended_all=self._has_raised)

    def _start_episodes(self, ids: Array) -> Array:
        self._runner.start_episodes(ids, self._stream(Stream.RESETS, self._resets))
        self._resets += 1
        self._lengths[ids] = 0
        if self._actions:
            arrays = self.sim.arrays()
            for name, origin in self._origins.items():
                origin[ids] = arrays[name].take(ids, 0)
        return self._first_obs(ids)

    def _first_obs(self, ids: Array) -> Array:
        """Observe all simulations, and note which of the new episodes `ids` start with a value that is not finite."""
        obs = self._observe()
        if not is_finite(obs):
            self._bad_starts = {
                index: cause for index in ids.tolist() if (cause := not_finite(self._inputs, obs[index]))
            }
            obs[list(self._bad_starts)] = 0
        return obs

    def _with_noise(self, *batches: Array) -> tuple[Array, ...]:
        """Append to each batch of observations a noisy copy of the groups that the task's `noise` names."""
        if not self._noise.size:
            return batches
        uniform = self._stream(Stream.OBS_NOISE, self.sim.steps).random((self.sim.nsim, self._noise.size), "f4")
        noise = (2 * uniform - 1) * self._noise
        return tuple(np.hstack([obs, obs.take(self._noisy_columns, 1) + noise]) for obs in batches)

    def _observe(self) -> Array:
        observation, count = self.task.observe(self.sim), len(self._lengths)
        parts = [np.reshape(group.pick(observation), (count, group.size)) for group in self._inputs]
        return np.concatenate(parts, 1, dtype=np.float32)


def _per_simulation(name: str, shard: SavedShard, saved: Sequence[SavedShard]) -> Array:
    """Give a saved shard's array, or else the model's default, or zeros, in the shape that another shard has it."""
    if name in shard.arrays:
        return shard.arrays[name]
    other = next(one.arrays for one in saved if name in one.arrays)
    return np.broadcast_to(
        other.get(name.replace("model/", "default/", 1) if "model/" in name else "", 0), other[name].shape
    )
