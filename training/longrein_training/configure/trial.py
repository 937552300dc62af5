"""Works out and checks what a trial will train, without JAX, so that mistakes show before Ray starts."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from longrein_base.errors import InputError, missing_extra
from longrein_policy.heads import BoxHead
from longrein_policy.policy import Policy
from longrein_training.algorithms import ALGORITHMS, algorithms_that
from longrein_training.configure.memory import check_policy_size
from longrein_training.engines import ENGINES
from longrein_training.envs.interface import EnvSpec
from longrein_training.nn.symmetry import is_tied
from longrein_training.obs.mirror import Reflections
from longrein_training.obs.spec import choose_views
from longrein_training.settings.schema import Settings
from longrein_training.trial_spec import TrialSpec


def make_trial_spec(settings: Settings, env: EnvSpec, sources: Mapping[str, Policy] | None = None) -> TrialSpec:
    sources, engine = sources or {}, ENGINES[settings.engine]
    init_policy = sources.get("init_from")
    if not all(map(find_spec, engine.modules)):
        raise missing_extra(f"engine={settings.engine}", settings.engine)
    groups = tuple(replace(group, image=None) for group in env.inputs) if env.on_device else env.inputs
    # Runs of the first release hid privileged groups from the actor only on the device.
    legacy = settings.legacy.model_copy(update={"actor_sees_privileged": False}) if env.on_device else settings.legacy
    obs = choose_views(
        settings.model_copy(update={"legacy": legacy}),
        groups,
        env.noisy,
        init_policy,
        takes_images=engine.images,
        has_own_critic=engine.critic_obs,
    )
    head = env.head
    if isinstance(head, BoxHead):
        inherited = init_policy.head.squash if init_policy and isinstance(init_policy.head, BoxHead) else None
        required = ALGORITHMS[settings.algo].with_settings(settings).squash
        head = replace(head, squash=required or inherited or head.squash)
    trial = TrialSpec(settings, env, obs, head, sources)
    if init_policy:
        trial.check_actions_of("init_from")
    _check_algorithm(trial)
    check_policy_size(trial)
    return _with_mirror(trial) if settings.network.symmetric else trial


def notes_on(trial: TrialSpec) -> list[str]:
    """Give what the user should know of the environment and its observations before training."""
    env = trial.env
    of_task = [*env.summary.splitlines(), *filter(None, [env.no_robot])]
    return [*of_task, *(f"Warning: {warning}" for warning in env.warnings), *trial.obs.notes]


def _with_mirror(trial: TrialSpec) -> TrialSpec:
    """Tie the trial's mirrored weights. Where that would be wrong, `auto` warns and `true` is refused."""
    try:
        mirror, note = _reflections(trial), "network.symmetric: mirrored weights are tied."
    except InputError as cause:
        if trial.settings.network.symmetric is True:
            raise InputError(f"'network.symmetric' cannot be true: {cause}") from None
        mirror, note = None, f"Warning: mirrored weights are not tied, so learning may need more steps: {cause}"
    return replace(trial, obs=replace(trial.obs, mirror=mirror, notes=(*trial.obs.notes, note)))


def _reflections(trial: TrialSpec) -> Reflections:
    mirror, obs = trial.env.mirror, trial.obs
    if isinstance(mirror, str):
        raise InputError(mirror)
    if obs.layout.images:
        raise InputError("the convolutions of an image cannot be tied.")
    actor, critic = (mirror.of_columns(obs.layout, view.columns) for view in (obs.actor, obs.critic))
    if trial.init_policy and not is_tied(trial.init_policy, actor, mirror.action):
        raise InputError("the policy of 'init_from' was not trained with this mirror, and tying would change it.")
    return Reflections(mirror.of_columns(obs.layout, np.arange(obs.layout.width)), actor, critic, mirror.action)


def _check_algorithm(trial: TrialSpec) -> None:
    """Refuse a trial that needs more than its algorithm declares."""
    algorithm, name = ALGORITHMS[trial.settings.algo].with_settings(trial.settings), trial.settings.algo.upper()
    head, env = trial.head, trial.settings.env
    if not algorithm.discrete_actions and (not isinstance(head, BoxHead) or head.dtype[0] != "f"):
        others = algorithms_that(lambda other: other.discrete_actions)
        raise InputError(f"{name} needs continuous actions, and {env} has discrete ones. Use {others}.")
    if not algorithm.unbounded_actions and isinstance(head, BoxHead) and not np.isfinite([head.low, head.high]).all():
        others = algorithms_that(lambda other: other.unbounded_actions)
        raise InputError(f"{name} needs bounded actions, and those of {env} are not. Use {others}.")
    if not algorithm.recurrent and trial.init_policy and trial.init_policy.is_recurrent:
        others = algorithms_that(lambda other: other.recurrent)
        raise InputError(f"The policy of 'init_from' is recurrent, which {name} cannot train. Use {others}.")
    if algorithm.check:
        algorithm.check(trial)


def describe_init_from(trial: TrialSpec) -> str:
    """Tell the user what a run takes from `init_from`, and what it does not."""
    assert trial.init_policy
    text = (
        f"From {trial.settings.init_from}: the actor, with its own layers and history, and its normaliser. Afresh: "
        "the critic (which `network` sizes), the exploration noise, the optimisers, the rate schedule and the step "
        "count."
    )
    theirs, ours = trial.init_policy.head, trial.head
    if isinstance(theirs, BoxHead) and isinstance(ours, BoxHead):
        if theirs.squash != ours.squash:
            name = trial.settings.algo.upper()
            text += f" {name} passes the actor's output through {ours.squash}, so its large actions start smaller."
        if not np.allclose(theirs.affine, replace(ours, squash=theirs.squash).affine):
            text += " Its action bounds were not this environment's, so its actions are rescaled."
    return text
