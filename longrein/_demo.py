"""Shows the whole product in one go, on one Ray."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

import longrein
from longrein._serve import serve_locally
from longrein_base.errors import InputError, Interrupted
from longrein_cluster.runtime.connect import connect
from longrein_experiments.console import chatter_to, say

# Short episodes teach a gait sooner, and make a video of ten seconds.
_SETTINGS = {"env": "HalfCheetah-v5", "env_kwargs.max_episode_steps": 200}


def run_demo(out: str | None, steps: int, address: str | None) -> Path:
    """Train, interrupt, resume, export, serve and evaluate a policy. Gives the page with its video."""
    began = time.monotonic()
    free = (path for number in itertools.count(1) if not (path := Path(f"runs/demo-{number}")).exists())
    folder = Path(out) if out else next(free)
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty. Give --out a new folder.")
    run, policy_file = folder / "run", folder / "policy.safetensors"

    settings = {**_SETTINGS, "steps": steps}
    words = " ".join(f"{key}={value}" for key, value in settings.items())
    say(f"1/5  longrein train {words} --out {run}\nThe demo presses Ctrl-C a quarter of the way in.")
    with chatter_to(folder / "ray.log"), connect(address):
        _train_until_interrupted(run, settings, steps // 4)

        say(f"\n2/5  longrein resume {run}")
        longrein.resume(run)

        say(f"\n3/5  longrein export {run} -o {policy_file}")
        policy = longrein.export(run, policy_file)

        say(f"\n4/5  longrein serve {policy_file}")
        observation = np.zeros(policy.inputs[0].shape)
        with serve_locally(policy) as url, longrein.Client(url) as client:
            say(f"The server's action: {client.act(observation).round(3)}")
        say(f"The file's action:   {policy.act(observation).round(3)}")

        say(f"\n5/5  longrein evaluate {policy_file} --out {folder / 'eval'} --episodes 2 --videos 1")
        result = longrein.evaluate(policy_file, folder / "eval", episodes=2, videos=1)
    say(
        f"Return {result.return_mean:,.0f}. That took {time.monotonic() - began:.0f} s. Open this page to watch it run:"
    )
    return folder / "eval" / "index.html"


def _train_until_interrupted(run: Path, settings: Mapping[str, object], steps: int) -> None:
    sent, over = threading.Event(), threading.Event()

    def press_ctrl_c() -> None:
        while not over.wait(0.3):
            with suppress(InputError):
                if any(trial.state == "running" and trial.steps > steps for trial in longrein.status(run).trials):
                    sent.set()
                    os.kill(os.getpid(), signal.SIGINT)
                    return

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    try:
        longrein.train(settings, run)
    except Interrupted:
        if not sent.is_set():  # The user has pressed Ctrl-C, not the demo.
            raise
    finally:
        over.set()
