"""Counts the positions and velocities that begin a Gymnasium MuJoCo observation, for network.first_features=state."""

from longrein_base.errors import InputError
from longrein_training.settings.schema import Settings


def with_state_counted(settings: Settings) -> Settings:
    """Replace `state` by its count for this model and these arguments. A sweep over those leaves it to each trial."""
    is_env_swept = any(key.partition(".")[0] in ("env", "env_kwargs") for key in settings.sweep.params)
    if settings.network.first_features != "state" or is_env_swept:
        return settings
    from longrein_training.envs.loading import load

    sizes: dict[str, int] = {}
    if ":" not in settings.env:  # Reading settings must not import a module that they name.
        with load(settings.env, settings.env_kwargs) as env:
            sizes = getattr(env.unwrapped, "observation_structure", {})
    if not sizes.keys() >= {"qpos", "qvel"}:
        raise InputError(f"network.first_features=state is for Gymnasium's MuJoCo tasks, not {settings.env}.")
    network = settings.network.model_copy(update={"first_features": int(sizes["qpos"] + sizes["qvel"])})
    return settings.model_copy(update={"network": network})
