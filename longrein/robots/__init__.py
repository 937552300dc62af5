"""Robots to train and to subclass, and the parts that tasks for legged robots need."""

from longrein.robots.get_up import GetUp
from longrein.robots.go1 import Go1Walk
from longrein.robots.joints import Joints
from longrein.robots.legged import Feet, gravity_direction, to_local
from longrein.robots.terrain import Terrain
from longrein.robots.walk import Walk

__all__ = ["Feet", "GetUp", "Go1Walk", "Joints", "Terrain", "Walk", "gravity_direction", "to_local"]
