"""What slow object storage costs a sweep: 32 trials at once, in a local folder and on S3 with 40 ms a request.

python benchmarks/storage.py

It needs the dev extra and about 14 GB of memory. The environment waits a while in each step, which takes no core, so
the trials stand for a cluster's. It counts its own steps, so the rate does not depend on what the run has recorded.
The S3 server shares this machine's cores. If they are all busy, the ratio measures that: raise --wait.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import LONGREIN
from targets import at_least, exit_on_a_miss

from longrein_cluster.runtime.head import embedded_head

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stores import Link, running

ENV = """
import os, time, gymnasium

class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(self.wait)
        with open(f"{self.tallies}/{os.getpid()}", "a") as tally:
            tally.write(".")
        return self.env.step(action)

def make(tallies, wait):
    env = Waiting(gymnasium.make("Pendulum-v1"))
    env.tallies, env.wait = tallies, wait
    return env
"""
SETTINGS = "env=waiting:make steps=1e9 num_envs=1 ppo.rollout=32 ppo.epochs=1 network.hidden=8 resources.cpus=1"
WARM_STEPS = 96


def sweep(args: argparse.Namespace, out: str, variables: dict[str, str], link: Link) -> tuple[float, ...]:
    """Steps a second, requests a second, the cores' load in percent, and the seconds to start and to stop."""
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as tallies:
        Path(work, "waiting.py").write_text(ENV)

        def steps() -> list[int]:
            return [tally.stat().st_size for tally in Path(tallies).iterdir()]

        given = [f"env_kwargs.tallies={tallies}", f"seeds=1-{args.trials}", f"checkpoint.every={args.every}"]
        given.append(f"env_kwargs.wait={args.wait}")
        with embedded_head(cpus=args.trials) as address, Path(work, "said").open("w") as said:
            command = [LONGREIN, "train", *SETTINGS.split(), *given, "--out", out, "--address", address()]
            began = time.monotonic()
            with subprocess.Popen(command, cwd=work, env=os.environ | variables, stderr=said) as driver:
                while sum(count > WARM_STEPS for count in steps()) < args.trials:
                    if driver.poll() is not None:
                        raise SystemExit(Path(said.name).read_text())
                    time.sleep(0.5)
                start, steps_before, requests_before = time.monotonic(), sum(steps()), link.requests
                load = psutil.cpu_percent(args.seconds)
                end, taken, requests = time.monotonic(), sum(steps()) - steps_before, link.requests - requests_before
                driver.send_signal(signal.SIGINT)
            return taken / (end - start), requests / (end - start), load, start - began, time.monotonic() - end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60, help="How long the rate is measured for.")
    parser.add_argument("--every", default="60s", help="The time between a trial's checkpoints.")
    parser.add_argument("--wait", type=float, default=0.05, help="Seconds in each step of the environment.")
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with running("s3") as server, tempfile.TemporaryDirectory() as folder:
        server.link.delay = 0.04
        places = {"local folder": f"{folder}/run", "S3, 40 ms": f"{server.new_bucket()}/run"}
        results = {name: sweep(args, out, server.variables, server.link) for name, out in places.items()}
    print(f"{'':14} {'steps/s':>8} {'ratio':>6} {'requests/s':>11} {'load':>5} {'all running, s':>15} {'stop, s':>8}")
    for name, (rate, requests, load, start, stop) in results.items():
        ratio = rate / results["local folder"][0]
        print(f"{name:14} {rate:8,.0f} {ratio:6.3f} {requests:11.0f} {load:4.0f}% {start:15.0f} {stop:8.1f}")
    at_least("The rate on S3, as a share of the local one", ratio, 0.95)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
