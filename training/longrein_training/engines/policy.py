"""Builds a trial's policy from its actor's layers, whichever engine has trained them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from longrein_base.arrays import Array
from longrein_policy.history import stack_episode
from longrein_policy.inputs import encode
from longrein_policy.layers import Layer
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import probe_observations
from longrein_policy.robot import lay_out
from longrein_training.obs.ignored_inputs import ignoring, is_ignored
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.trial_spec import TrialSpec


def make_policy(
    trial: TrialSpec, obs_normalizer: ObsNormalizer, layers: Sequence[Layer], forward: Callable[[Array], Array]
) -> Policy:
    """Make the policy of an actor's layers. Its probes come from `forward`, the engine's own network on an episode."""
    view, history = trial.obs.policy, trial.obs.layout.history
    normalizer, is_constant = obs_normalizer.for_policy(view), obs_normalizer.is_constant(view)
    layers = ignoring(layers, is_constant)  # The weights of an input that never varied are still random.
    observations = probe_observations(view.groups, normalizer)
    features = normalizer(stack_episode(encode(view.groups, observations), history))
    outputs = forward(features * ~(is_constant & is_ignored(layers, view.width)))
    robot = trial.env.robot
    if robot and trial.env.measurements:
        robot = replace(robot, observation=lay_out(view.groups, trial.env.measurements))
    return Policy(
        view.groups,
        normalizer,
        layers,
        trial.head,
        env=trial.settings.env,
        env_kwargs=trial.settings.env_kwargs,
        control_period=trial.env.control_period,
        robot=robot,
        probes=Probes(observations, trial.head(outputs[:, : trial.head.width])),
        history=history,
    )
