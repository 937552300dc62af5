"""Robots to train and to subclass, and the maths that tasks for legged robots need."""

from longrein.robots.go1 import Go1Walk
from longrein.robots.legged import Feet, gravity_direction, to_local

__all__ = ["Feet", "Go1Walk", "gravity_direction", "to_local"]
