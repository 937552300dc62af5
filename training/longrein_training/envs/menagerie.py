"""Fetches robots through Menagerie's own package, which locks, verifies and caches them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longrein_base.errors import InputError, missing_extra


def menagerie_scene(robot: str) -> Path:
    """Fetch a robot, and give its main MJCF file."""
    with _fetching(robot) as found:
        return found.xml()


@contextmanager
def _fetching(robot: str) -> Iterator[Any]:
    try:
        import mujoco_menagerie
    except ImportError:
        raise missing_extra(f"The robot {robot}", "playground") from None
    try:
        yield mujoco_menagerie.get(robot)
    except (mujoco_menagerie.MenagerieError, OSError) as error:
        raise InputError(
            f"Cannot get the robot {robot} from MuJoCo Menagerie: {error}\n"
            f"On a node with no internet, set MENAGERIE_ROOT to a folder that holds Menagerie's {robot}/."
        ) from None


class _Robots:
    """Stands for Playground's folder of all robots, and fetches only those that a task looks into."""

    def exists(self) -> bool:
        return True

    def __truediv__(self, robot: str) -> Any:
        from etils import epath

        with _fetching(robot) as found:
            return epath.Path(found.path())


@contextmanager
def robots_on_demand() -> Iterator[None]:
    """Fetch only the robots that the block needs, unless Playground has a clone of Menagerie already.

    Playground would clone all of it into site-packages, with no lock.
    """
    from mujoco_playground._src import mjx_env

    clone = mjx_env.MENAGERIE_PATH
    if os.environ.get("MENAGERIE_ROOT") or not clone.exists():
        mjx_env.MENAGERIE_PATH = _Robots()
    try:
        yield
    finally:
        mjx_env.MENAGERIE_PATH = clone
