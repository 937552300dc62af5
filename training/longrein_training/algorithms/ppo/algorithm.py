"""PPO: collect a rollout, estimate advantages, then take epochs of gradient steps on the clipped loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.policy import Policy
from longrein_training.algorithms.ppo.losses import gae, policy_loss, value_loss
from longrein_training.algorithms.ppo.settings import PPOSettings
from longrein_training.devices import compile_side_by_side
from longrein_training.envs.interface import Rollout
from longrein_training.nn.distributions import distribution_for
from longrein_training.nn.export import export_policy
from longrein_training.nn.images import Images, for_update
from longrein_training.nn.initial import actor_layers, critic_layers
from longrein_training.nn.modules import Params
from longrein_training.nn.normalizers import ObsNormalizer, RunningMeanStd
from longrein_training.nn.optimizer import TrainState
from longrein_training.nn.policy_layers import from_policy_layers
from longrein_training.rollout.collector import Collector
from longrein_training.rollout.minibatches import HiddenState, Minibatches
from longrein_training.rollout.monitor import Monitor
from longrein_training.rollout.reward_scaler import RewardScaler
from longrein_training.trial_spec import TrialSpec

Metrics = dict[str, jax.Array]
Loss = Callable[[Params, "Batch", HiddenState, Images], tuple[jax.Array, Metrics]]
ADAM_EPSILON = 1e-5


class UpdateCarry(NamedTuple):
    """What the compiled update changes. The actor and the critic share no parameters."""

    actor: TrainState
    critic: TrainState
    critic_hidden_state: jax.Array  # [env, size]; the size is 0 without a recurrent layer.


class State(NamedTuple):
    carry: UpdateCarry
    actor_hidden_state: Array  # [env, size]
    obs_rms: RunningMeanStd
    reward_scaler: RewardScaler


class Batch(NamedTuple):
    """Each is [time, env, ...]. In a minibatch for networks with no hidden state, each is [sample, ...]."""

    actor_obs: jax.Array
    critic_obs: jax.Array
    episode_start: jax.Array
    raw_action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    returns: jax.Array
    diverged: jax.Array | None = None  # None if no step did, which spares a healthy run the masks.


class PPO:
    def __init__(self, trial: TrialSpec, envs: Monitor, rng: np.random.Generator) -> None:
        self.trial, self.envs = trial, envs
        self.settings, self.gamma = trial.settings.section(PPOSettings), trial.settings.gamma
        self.obs_normalizer = ObsNormalizer(trial)
        self.distribution = distribution_for(trial.head)
        self.critic, critic_params = from_policy_layers(critic_layers(rng, trial, orthogonal=True))
        self.actor, actor_params = from_policy_layers(actor_layers(rng, trial, orthogonal=True))
        actor_params |= self.distribution.init_params(self.settings.initial_std)
        self.state = State(
            UpdateCarry(
                TrainState.create(actor_params),
                TrainState.create(critic_params),
                jnp.asarray(self.critic.init_hidden_state(envs.count)),
            ),
            self.actor.init_hidden_state(envs.count),
            self.obs_normalizer.init_rms,
            RewardScaler.create(envs.count),
        )
        self.collector = Collector(trial, envs, self.obs_normalizer, self.actor, self.distribution.sample)
        recurrent = bool(self.actor.state_size or self.critic.state_size)
        self.minibatches = Minibatches(trial.settings, self.settings.minibatch, self.settings.epochs, recurrent)
        self.compiled_update = compile_side_by_side(self.update, trial.settings, self.settings.minibatch, critic_params)

    def iterate(self, rng: np.random.Generator, lr: float) -> Metrics:
        carry, hidden_state, obs_rms, reward_scaler = self.state

        noise = self.distribution.noise(rng, carry.actor.params, (self.settings.rollout, self.envs.count))
        rollout, next_hidden_state = self.collector.collect(carry.actor.params, obs_rms, hidden_state, noise)

        obs_rms = self.obs_normalizer.update(obs_rms, rollout.obs, self.envs)
        rollout, images = for_update(rollout, self.envs.images, self.obs_normalizer.stats(obs_rms))
        if self.settings.normalize_rewards:
            is_record = self.envs.verdict.is_record
            reward, reward_scaler = reward_scaler.scale(rollout.reward, rollout.episode_start, is_record, self.gamma)
            rollout = rollout._replace(reward=reward)

        indices = self.minibatches.shuffle(rng)
        diverged = rollout.diverged if rollout.diverged.any() else None
        (actor, actor_metrics), (critic, critic_hidden_state, critic_metrics) = self.compiled_update(
            carry, rollout, hidden_state, images, indices, np.float32(lr), diverged
        )
        self.state = State(UpdateCarry(actor, critic, critic_hidden_state), next_hidden_state, obs_rms, reward_scaler)
        return actor_metrics | critic_metrics

    def update(
        self,
        carry: UpdateCarry,
        rollout: Rollout[jax.Array],
        actor_hidden_state: jax.Array,
        images: Images,
        indices: jax.Array,
        lr: jax.Array,
        diverged: jax.Array | None = None,
    ) -> tuple[tuple[TrainState, Metrics], tuple[TrainState, jax.Array, Metrics]]:
        """All epochs, for the actor and for the critic. The hidden states are from before the rollout's first step."""
        batch, next_hidden_state = self.make_batch(carry, rollout, images, diverged)

        def train(state: TrainState, loss: Loss, hidden_state: jax.Array) -> tuple[TrainState, Metrics]:
            def gradient_step(state: TrainState, minibatch: Batch, hidden: HiddenState) -> tuple[TrainState, Metrics]:
                grads, metrics = jax.grad(loss, has_aux=True)(state.params, minibatch, hidden, images)
                return state.apply_gradients(grads, lr, self.settings.max_grad_norm, ADAM_EPSILON), metrics

            state, metrics = self.minibatches.scan(gradient_step, state, batch, hidden_state, indices)
            return state, jax.tree.map(jnp.mean, metrics)

        actor, actor_metrics = train(carry.actor, self.actor_loss, actor_hidden_state)
        critic, critic_metrics = train(carry.critic, self.critic_loss, carry.critic_hidden_state)
        critic_metrics["explained_variance"] = 1 - batch.advantage.var() / (batch.returns.var() + 1e-8)
        return (actor, actor_metrics), (critic, next_hidden_state, critic_metrics)

    def make_batch(
        self, carry: UpdateCarry, rollout: Rollout[jax.Array], images: Images, diverged: jax.Array | None
    ) -> tuple[Batch, jax.Array]:
        """The rollout with its advantages and returns. Also gives the critic's hidden state after the last step."""
        norm_obs = self.obs_normalizer.normalize(rollout.obs, images.obs_stats)
        norm_next_obs = self.obs_normalizer.normalize(rollout.next_obs, images.obs_stats)
        actor_obs = norm_obs[..., self.trial.actor_columns]
        critic_obs = norm_obs[..., self.trial.critic_columns]
        next_critic_obs = norm_next_obs[..., self.trial.critic_columns]

        params, episode_start = carry.critic.params, rollout.episode_start

        def values(hidden_state: jax.Array, steps: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            obs, next_obs = (images.features(self.obs_normalizer, x, self.trial.critic_columns) for x in steps[:2])
            value, hidden_states = self.critic.apply({"params": params}, obs, hidden_state, steps[2])
            # One further step from each hidden state, since after a time limit the next row belongs to a new episode.
            next_value, _ = self.critic.apply({"params": params}, next_obs[None], hidden_states)
            return hidden_states[-1], (value[..., 0], next_value[0, ..., 0])

        steps = critic_obs, next_critic_obs, episode_start
        if self.trial.layout.is_image[self.trial.critic_columns].any():  # All steps' pixels at once would be large.
            hidden_state, by_step = jax.lax.scan(values, carry.critic_hidden_state, tuple(x[:, None] for x in steps))
            value, next_value = (x[:, 0] for x in by_step)
        else:
            hidden_state, (value, next_value) = values(carry.critic_hidden_state, steps)

        reward, terminated, done = rollout.reward, rollout.terminated, rollout.done
        advantage = gae(reward, value, next_value, terminated, done, self.gamma, self.settings.gae_lambda, diverged)
        log_prob = self.distribution.log_prob(carry.actor.params, rollout.dist_params, rollout.raw_action)
        returns = value + advantage
        batch = Batch(actor_obs, critic_obs, episode_start, rollout.raw_action, log_prob, advantage, returns, diverged)
        return batch, hidden_state

    def actor_loss(
        self, params: Params, batch: Batch, hidden_state: HiddenState, images: Images
    ) -> tuple[jax.Array, Metrics]:
        obs = images.features(self.obs_normalizer, batch.actor_obs, self.trial.actor_columns)
        dist_params, _ = self.actor.apply({"params": params}, obs, hidden_state, batch.episode_start)
        log_prob = self.distribution.log_prob(params, dist_params, batch.raw_action)
        loss, kl = policy_loss(log_prob, batch.log_prob, batch.advantage, self.settings.clip, batch.diverged)
        entropy = self.distribution.entropy(params, dist_params)
        return loss - self.settings.entropy * entropy, {"actor_loss": loss, "entropy": entropy, "kl": kl}

    def critic_loss(
        self, params: Params, batch: Batch, hidden_state: HiddenState, images: Images
    ) -> tuple[jax.Array, Metrics]:
        obs = images.features(self.obs_normalizer, batch.critic_obs, self.trial.critic_columns)
        value, _ = self.critic.apply({"params": params}, obs, hidden_state, batch.episode_start)
        loss = value_loss(value[..., 0], batch.returns, batch.diverged)
        return loss, {"critic_loss": loss}

    def start_stage(self) -> None:
        self.state = self.state._replace(reward_scaler=RewardScaler.create(self.envs.count))

    def policy(self) -> Policy:
        params = self.state.carry.actor.params
        return export_policy(self.trial, self.actor, params, self.obs_normalizer, self.state.obs_rms)
