"""Tiny environments with cameras."""

import numpy as np
from gymnasium import spaces

from toy_envs import Toy

LAYOUTS = {
    "colour": spaces.Box(0, 255, (16, 20, 3), np.uint8),
    "channels first": spaces.Box(0, 255, (3, 16, 20), np.uint8),
    "grey": spaces.Box(0, 255, (16, 20), np.uint8),
    "depth": spaces.Box(0, 5000, (16, 20, 1), np.float32),
}


class Spot(Toy):
    """A bright spot is on the left or the right, on noise, and the action must point to it."""

    def __init__(self, layout="colour", length=3):
        super().__init__(length, truncates=True)
        self.observation_space = self.camera = LAYOUTS[layout]

    def picture(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        picture = self.np_random.uniform(0, 0.2, (16, 20))
        picture[6:10, (3 if self.cue < 0 else 13) + np.arange(4)] = 1
        picture = picture[..., None] if self.camera.shape[:2] == (16, 20) and len(self.camera.shape) == 3 else picture
        return (picture * self.camera.high).astype(self.camera.dtype)

    def observe(self):
        return self.picture()

    def reward(self, action):
        return float(action[0] * self.cue)


class TwoCameras(Spot):
    def __init__(self, length=3):
        super().__init__(length=length)
        groups = {"a_left": self.camera, "age": spaces.Box(0, 99, (1,)), "depth": LAYOUTS["depth"]}
        self.observation_space = spaces.Dict(groups | {"privileged_side": spaces.Box(-1, 1, (1,))})

    def observe(self):
        depth = self.np_random.uniform(0, 5000, (16, 20, 1)).astype(np.float32)
        left = self.picture()
        return {
            "a_left": left,
            "age": np.float32([self.age]),
            "depth": depth,
            "privileged_side": np.float32([self.cue]),
        }
