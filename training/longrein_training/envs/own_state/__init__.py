"""Saves what an environment or a task keeps in its own attributes, such as a curriculum's level.

Each object that it can change in place is a *part*, known by its path from `self` at construction. A saved state
lists what has changed in each part since. With each change goes a checksum of the value that it replaced, so that a
resume can tell where the constructor now gives another, which then stands.
"""

from longrein_training.envs.own_state.state import OwnState, Setup, twin_of

__all__ = ["OwnState", "Setup", "twin_of"]
