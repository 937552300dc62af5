"""Adapts RLlib's PPO and SAC, which differ in their config, update, metrics and the state that we keep for them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID

from longrein_base.arrays import Array
from longrein_policy.inputs import Normalizer
from longrein_training.algorithms.ppo.settings import PPOSettings
from longrein_training.algorithms.sac.buffer import MAX_UPDATES_PER_CALL, Quarantine, ReplayBuffer, Transitions
from longrein_training.algorithms.sac.settings import SACSettings
from longrein_training.engines.rllib import learner
from longrein_training.engines.rllib.fragments import Fragment
from longrein_training.engines.rllib.learner import on_learners
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.rollout.episodes import discounted_returns
from longrein_training.rollout.reward_scaler import scale_rewards
from longrein_training.trial_spec import TrialSpec

Options = dict[str, Any]


class RllibAlgorithm(Protocol):
    state: Any  # A named tuple of what is kept outside RLlib's learners.

    def __init__(self, trial: TrialSpec) -> None: ...

    def configure(self, activation: str, learners: int) -> tuple[Any, Options, Options]:
        """Give RLlib's config, and this algorithm's own values for it and for its model config."""

    def start(self, learners: Any) -> None:
        """Prepare a learner group that has just been made."""

    def update(
        self, learners: Any, fragments: list[Fragment], normalize: Normalizer, steps: range, rng: np.random.Generator
    ) -> dict[str, float]:
        """Learn from the rollout of these `steps` of the trial, and give the metrics."""

    def start_stage(self) -> None:
        """Forget whatever holds rewards or transitions, since the task has changed."""


class PPOState(NamedTuple):
    return_rms: RunningMeanStd


class PPO:
    def __init__(self, trial: TrialSpec) -> None:
        self._trial, self._settings = trial, trial.settings.section(PPOSettings)
        self._discounted_return = np.zeros((trial.settings.num_envs, 1))  # Not saved: a resume begins new episodes.
        self.start_stage()

    def start_stage(self) -> None:
        self.state = PPOState(RunningMeanStd.create(1))

    def configure(self, activation: str, learners: int) -> tuple[Any, Options, Options]:
        iteration_steps = self._trial.settings.iteration_steps
        minibatches = max(iteration_steps // self._settings.minibatch, 1)
        per_learner = max(iteration_steps // learners, 1)
        values = {
            # RLlib's default clips the critic's loss at 10, which stops its learning wherever returns are large.
            "vf_clip_param": math.inf,
            "train_batch_size_per_learner": per_learner,
            "minibatch_size": max(per_learner // minibatches, 1),
        }
        return PPOConfig(), values, {"vf_share_layers": False, "free_log_std": self._trial.head.kind == "box"}

    def start(self, learners: Any) -> None:
        on_learners(learners, learner.set_std, std=self._settings.initial_std)

    def update(
        self, learners: Any, fragments: list[Fragment], normalize: Normalizer, steps: range, rng: np.random.Generator
    ) -> dict[str, float]:
        fragments = [fragment for fragment in fragments if fragment.episode]
        if not fragments:
            return {}
        return_rms = self.state.return_rms.update(np.concatenate([self._returns(one) for one in fragments]))
        if not any(one.verdict.is_record.any() for one in fragments):  # See RewardScaler.scale.
            self.state = PPOState(return_rms)
        for episode, _, _ in fragments:
            episode.set_observations(new_data=normalize(episode.get_observations()))
            if self._settings.normalize_rewards:
                episode.set_rewards(new_data=scale_rewards(episode.get_rewards(), return_rms))
        results = learners.update(
            episodes=[fragment.episode for fragment in fragments],
            timesteps={"num_env_steps_sampled_lifetime": steps.stop},
            num_epochs=learners.config.num_epochs,
            minibatch_size=learners.config.minibatch_size,
            shuffle_batch_per_epoch=learners.config.shuffle_batch_per_epoch,
        )
        return _metrics(
            results[0],
            actor_loss="policy_loss",
            critic_loss="vf_loss",
            entropy="entropy",
            kl="mean_kl_loss",
            explained_variance="vf_explained_var",
            kl_coefficient="curr_kl_coeff",
        )

    def _returns(self, fragment: Fragment) -> Array:
        """Give the discounted return at each step, as [time, 1]. The next fragment leaves out record rewards."""
        episode, slot, verdict = fragment
        rewards, is_start = episode.get_rewards()[:, None], np.arange(len(episode))[:, None] + episode.t_started == 0
        returns, lasting = (
            discounted_returns(self._discounted_return[slot], counted, is_start, self._trial.settings.gamma)
            for counted in (rewards, rewards * ~verdict.is_record)
        )
        self._discounted_return[slot] = lasting[-1]
        return returns


class SACState(NamedTuple):
    pending_updates: float  # The fraction of a gradient step that is left over.
    replay: ReplayBuffer  # RLlib's buffer holds objects that only pickle can store, and is far slower to sample.
    quarantine: Quarantine


class SAC:
    def __init__(self, trial: TrialSpec) -> None:
        self._trial, self._settings = trial, trial.settings.section(SACSettings)
        self.start_stage()

    def start_stage(self) -> None:
        width = self._trial.transition_width
        self.state = SACState(0.0, ReplayBuffer(self._settings.buffer, width), Quarantine(width))

    def configure(self, activation: str, learners: int) -> tuple[Any, Options, Options]:
        settings = self._trial.settings
        values = dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), settings.lr)
        model = {"fusionnet_hiddens": settings.network.hidden[-1:], "fusionnet_activation": activation}
        return SACConfig(), values, model

    def start(self, learners: Any) -> None:
        pass

    def update(
        self, learners: Any, fragments: list[Fragment], normalize: Normalizer, steps: range, rng: np.random.Generator
    ) -> dict[str, float]:
        pending_updates, replay, quarantine = self.state
        for episode, slot, verdict in fragments:
            transitions = self._transitions(episode)
            replay.add_rows(quarantine.exchange(transitions, verdict, first_env=slot))
            if episode:
                replay.add(transitions, keep=~verdict.is_pending)
        pending_updates += self._settings.updates_per_step * max(
            steps.stop - max(steps.start, self._settings.warmup), 0
        )
        updates, results = int(pending_updates) if len(replay) else 0, {}
        self.state = SACState(pending_updates - updates, replay, quarantine)
        for first in range(0, updates, MAX_UPDATES_PER_CALL):
            rows = replay.sample(rng, (min(updates - first, MAX_UPDATES_PER_CALL), self._settings.batch))
            batches = Transitions.from_rows(rows, self._trial.obs.layout.width)
            batches = batches._replace(obs=normalize(batches.obs), next_obs=normalize(batches.next_obs))
            results = on_learners(learners, learner.update_sac, batches=batches, steps=steps.stop)[0]
        metrics = _metrics(
            results, actor_loss="policy_loss", critic_loss="qf_loss", entropy="logps", temperature="alpha_value"
        )
        return metrics | {"entropy": -metrics["entropy"]}

    def _transitions(self, episode: Any) -> Transitions[Array]:
        """Give a fragment's steps as [time, 1, ...]."""
        if not episode:
            return Transitions.from_rows(np.zeros((0, 1, self._trial.transition_width)), self._trial.obs.layout.width)
        obs, terminated = episode.get_observations(), np.zeros((len(episode), 1))
        terminated[-1] = episode.is_terminated
        columns = obs[:-1], obs[1:], episode.get_actions(), episode.get_rewards()[:, None], terminated
        return Transitions(*(column[:, None] for column in columns))


ALGORITHMS: dict[str, type[RllibAlgorithm]] = {"ppo": PPO, "sac": SAC}


def _metrics(results: Mapping[str, Any], **keys: str) -> dict[str, float]:
    """Take our metrics from an update's results. `keys` gives RLlib's name for each of ours."""
    found = results.get(DEFAULT_MODULE_ID, {})
    return {name: float(np.ravel(found[key].peek())[-1]) if key in found else math.nan for name, key in keys.items()}
