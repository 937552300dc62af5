"""The environment of the runs *-depth in fixtures/. Their checkpoints hold this file's hash, so it must not change."""

import numpy as np
from gymnasium import spaces

from released_envs import Drift


class DepthDrift(Drift):
    """Its position is the one near pixel of a float image. It also has an input that never changes."""

    observation_space = spaces.Dict(depth=spaces.Box(0, 3, (18, 18)), spare=spaces.Box(-1, 1, (1,)))

    def observe(self):
        depth = np.full((18, 18), 3, np.float32)
        depth[tuple((self.position + 8).astype(int))] = 0.5
        return {"depth": depth, "spare": np.zeros(1, np.float32)}
