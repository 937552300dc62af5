"""Images within a compiled update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from longrein_base.arrays import Array
from longrein_policy.images import image_layout
from longrein_training.envs.interface import Rollout
from longrein_training.nn.normalizers import ObsNormalizer
from longrein_training.rollout.frames import FrameStore


class Images(NamedTuple):
    """What turns the image columns of observations, which hold places in `frames`, into pixels."""

    frames: dict[int, Any]  # [place, pixels] by an image's column of a frame. Empty in a trial without any.
    obs_stats: Any
    shift: Any = None  # [batch, (down, right)], as a share of the image's sides.

    def features(self, normalizer: ObsNormalizer, norm_obs: jax.Array, columns: Array) -> jax.Array:
        """What a network takes, from `norm_obs` that has these columns."""
        layout = normalizer.layout

        def pixels(column: int, places: jax.Array) -> jax.Array:
            source = int(layout.frame_columns[column])
            frames = self.frames[source].at[places.astype(int)].get(mode="promise_in_bounds")
            return frames if self.shift is None else shifted(frames, layout.images[source].shape, self.shift)

        return normalizer.with_pixels(norm_obs, columns, self.obs_stats, pixels)


def for_update(rollout: Rollout[Array], store: FrameStore | None, obs_stats: Array) -> tuple[Rollout[Array], Images]:
    """The rollout with places for its frames' numbers, and the frames that they are places in."""
    if store is None:
        return rollout, Images({}, obs_stats)
    rollout = rollout._replace(obs=store.with_places(rollout.obs), next_obs=store.with_places(rollout.next_obs))
    return rollout, Images(store.frames, obs_stats)


def shifted(frames: jax.Array, stored_shape: tuple[int, ...], shift: jax.Array) -> jax.Array:
    """Each of `frames` [batch, pixels] moves by whole pixels, and its edge fills the gap (Kostrikov et al., 2020)."""
    (height, width, channels), channels_first = image_layout(stored_shape)
    # With the channels folded into the axes around these two, both layouts are one case.
    image = frames.reshape(
        len(frames), *((channels, height, width, 1) if channels_first else (1, height, width, channels))
    )
    pixels = jnp.rint(shift * jnp.array([height, width])).astype(int)
    rows = (jnp.arange(height) - pixels[:, :1]).clip(0, height - 1)
    columns = (jnp.arange(width) - pixels[:, 1:]).clip(0, width - 1)
    moved = jax.vmap(lambda frame, rows, columns: frame[:, rows][:, :, columns])(image, rows, columns)
    return moved.reshape(frames.shape)
