"""A head, two workers and an object store, each with its own address and no disk in common."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clusters import RAY
from commands import wait_for
from launches import assert_as_if_unbroken, project, running_past, saves, trials_when
from longrein_experiments.runs.checkpoints import checkpoint_folders
from longrein_experiments.runs.reading import open_run
from stores import running
from systems.namespaces import BRIDGE, GATEWAY, new_network, shield
from systems.needs import needs

machine = needs(apt={"ip": "iproute2", "nsenter": "util-linux"})
STEPS = 16384
SHARDED = "shards=4 overlap=true"
STATE_UPLOAD = re.compile(r"PUT /.*/(seed-\d\.\d+\.\d+/checkpoint_\d+)/state-000")


def plug(host, state):
    subprocess.run(["ip", "link", "set", f"{BRIDGE}-{host.address.rpartition('.')[2]}", state], check=True)


class Hosts:
    """Starts Ray and submits jobs on the hosts of a network."""

    def __init__(self, folder, network, store, monkeypatch):
        # Each machine's /run is its own, and holds all that Ray and Longrein write there.
        private = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR", "XDG_CACHE_HOME"), "/run")
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        health = {"RAY_health_check_period_ms": "2000", "RAY_health_check_timeout_ms": "4000"}
        for name, value in (shield() | store.variables).items():
            monkeypatch.setenv(name, value)
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.env, self.folder, self.add = os.environ | private | token | health | path, folder, network.add
        self.store, self.run = store, store.new_bucket() / "run"

    def start_ray(self, host, *options):
        log = self.folder / f"{host.name}.log"
        log.write_text("")
        command = [RAY, "start", "--block", f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
        ray = host.start(*command, *options, log=log, env=self.env | {"NODE": host.name, "PYTHONUNBUFFERED": "1"})
        wait_for(lambda: ray.poll() is not None or "Ray runtime started" in log.read_text())
        assert ray.poll() is None, log.read_text()
        return ray

    def join(self, host, head):
        return self.start_ray(host, f"--address={head.address}:6379", "--num-cpus=1")

    def submit(self, head, *command):
        options = ["--address=http://127.0.0.1:8265", "--no-wait", f"--working-dir={self.folder / 'work'}"]
        head.run(RAY, "job", "submit", *options, "--", "longrein", *command, env=self.env)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    with new_network(tmp_path) as network, running("s3", GATEWAY) as store:
        yield Hosts(tmp_path, network, store, monkeypatch)


def test_a_sharded_trial_goes_on_without_a_host_whose_link_is_cut_and_takes_it_back(tmp_path, hosts):
    def nodes_that_collected():
        return [note.read_text().partition(" ")[0] for note in tmp_path.glob("ran-*")]  # It may be empty yet.

    def saves_again():
        return running_past(hosts.run, saves(hosts.run)[0])

    _, settings = project(tmp_path)
    head, a, b = (hosts.add(name) for name in ("head", "a", "b"))
    hosts.start_ray(head, "--head", "--num-cpus=0")
    hosts.join(a, head)
    given = [*settings, *SHARDED.split(), f"steps={STEPS}", "checkpoint.every=2s"]
    hosts.submit(head, "train", *given, "--out", hosts.run)
    running_past(hosts.run, 0)  # The learner is on `a`, with all shards.
    ray_on_b = hosts.join(b, head)
    wait_for(lambda: "b" in nodes_that_collected())
    saves_again()

    plug(b, "down")
    trials_when(hosts.run, lambda trials: trials[0].resumed_at)
    saves_again()
    plug(b, "up")
    ray_on_b.wait(180)  # It learns that the head has given it up.
    hosts.join(b, head)
    wait_for(lambda: nodes_that_collected().count("b") == 2)
    (tmp_path / "hurry").touch()
    (trial,) = trials_when(hosts.run, lambda trials: trials[0].state == "done")
    assert len(trial.resumed_at) == 1
    assert_as_if_unbroken(hosts.run, tmp_path, STEPS, more=SHARDED)


def test_a_run_outlives_a_worker_that_is_cut_off_in_a_save_and_then_its_head(tmp_path, hosts):
    _, settings = project(tmp_path)
    run, store, start_ray, join, submit = hosts.run, hosts.store, hosts.start_ray, hosts.join, hosts.submit

    def both_save_again():
        before = saves(run)
        trials_when(run, lambda _: all(now > then for now, then in zip(saves(run), before, strict=True)))

    head, a, b = (hosts.add(name) for name in ("head", "a", "b"))
    start_ray(head, "--head", "--num-cpus=0")
    ray_on_a, _ = join(a, head), join(b, head)
    uploads, cut = [], []

    def watch(address, request):
        if upload := STATE_UPLOAD.match(request):
            uploads.append((upload[1], address))
            if address == a.address and sum(host == address for _, host in uploads) == 3 and not cut:
                plug(a, "down")  # The store gets this file, and `a` never hears so.
                cut.append(upload[1])

    store.link.watch = watch
    submit(head, "train", *settings, "seeds=0,1", f"steps={STEPS}", "checkpoint.every=2s", "--out", run)
    name = wait_for(lambda: cut, 300)[0].partition(".")[0]

    # The head gives the worker up. When the worker returns, its Ray learns so and ends, and is started again.
    trials_when(run, lambda trials: any(trial.name == name and trial.state == "interrupted" for trial in trials))
    plug(a, "up")
    ray_on_a.wait(180)
    join(a, head)
    both_save_again()

    before = saves(run)
    for host in (head, a, b):
        host.power_off()
    head, a, b = (hosts.add(name) for name in ("head2", "a2", "b2"))
    start_ray(head, "--head", "--num-cpus=0")
    submit(head, "resume", run)
    for host in (a, b):
        join(host, head)
    (tmp_path / "hurry").touch()
    trials = trials_when(run, lambda trials: {trial.state for trial in trials} == {"done"})

    assert_as_if_unbroken(run, tmp_path, STEPS)
    folder = open_run(run)
    assert all(trial.resumed_at[-1] >= saved for trial, saved in zip(trials, before, strict=True))
    assert not (folder.checkpoints_folder / cut[0]).exists()  # The half that `a` had stored has been pruned.
    for trial in trials:
        assert len(trial.resumed_at) == (2 if trial.name == name else 1)
        steps = pq.read_table(pa.BufferReader(folder.metrics(trial).read_bytes()))["steps"].to_pylist()
        assert steps == list(range(256, STEPS + 1, 256))
        stored = list(checkpoint_folders(folder.attempts()[trial.name]))
        assert stored == [checkpoint.location for checkpoint in folder.checkpoints(trial)]  # None is torn.
        assert len(stored) == folder.settings.checkpoint.keep
