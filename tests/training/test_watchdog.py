"""The watchdog, in processes of their own, since it ends them."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from longrein_training.health.watchdog import shown_if_slow

pytestmark = pytest.mark.slow
SCRIPT = """
import ctypes, sys, time
import gymnasium, jax
from longrein_training.health import watchdog
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.spaces import inputs_of
from toy_envs import Toy

class Stuck(Toy):
    def reward(self, action):
        {work}
        return 0.0

def long_to_trace(x):
    time.sleep(2)
    return x

watchdog._LOOK_SECONDS = 0.05
env = Guarded(Stuck(length=99), inputs_of(Toy.observation_space))
env.reset(0)
jax.numpy.zeros(1)
watchdog.start(1)
time.sleep({outside})
for calls in range({calls}):
    env.step(env.env.action_space.sample())
"""


def run(work, calls=1, outside=0):
    script = SCRIPT.format(work=work, calls=calls, outside=outside)
    return subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.parametrize("work", ["while True: pass", "ctypes.PyDLL(None).sleep(60)"], ids=["loop", "holding the GIL"])
def test_a_call_that_never_returns_ends_the_process_with_its_stack(work):
    result = run(work)
    assert result.returncode == 1
    assert "line 11 in reward" in result.stderr


def test_what_is_slow_or_compiling_or_outside_the_environment_is_left_alone():
    """Each call takes more than the last, and the third more than the limit."""
    result = run("jax.jit(long_to_trace)(1.0) if calls == 0 else time.sleep(0.6 * calls)", calls=3, outside=1.5)
    assert result.returncode == 0, result.stderr
    assert "One call of the environment has taken" in result.stderr


def test_the_users_own_process_is_only_told_where_it_waits(capfd):
    with shown_if_slow("The quick one", 0.4):
        pass
    with shown_if_slow("The slow one", 0.4):
        time.sleep(1)
    said = capfd.readouterr().err
    assert said.startswith("The slow one has taken")
    assert "in test_the_users_own_process" in said
