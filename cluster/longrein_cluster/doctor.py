"""Checks devices, rendering, storage and the cluster, and says how to fix each."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Literal

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_cluster.runtime.connect import connect
from longrein_cluster.runtime.nodes import node_of
from longrein_experiments.console import chatter_to
from longrein_experiments.runs.lock import locked
from longrein_training.process import SHARED_GPU
from longrein_training.rendering.backends import find_backend

_NODE_SECONDS = 180
_ASK_JAX = """
import json, jax
(jax.numpy.ones((8, 8)) @ jax.numpy.ones(8)).block_until_ready()
print(json.dumps([jax.__version__, jax.default_backend(), [device.device_kind for device in jax.devices()]]))
"""


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    mend: str = ""  # How to fix it. `doctor --json` shows this name.


def examine(address: str | None, storage: str | None) -> Iterator[Finding]:
    location = None if storage is None else Location.parse(storage).absolute()
    yield check_devices()
    yield check_rendering()
    with ExitStack() as stack:
        finding, marker = check_storage(location, stack)
        yield finding
        yield from check_cluster(address, marker)


def check_devices(declared_gpus: float = 0) -> Finding:
    """Check what JAX computes on. It runs in a process of its own, as it keeps the GPU and a driver can crash it."""
    try:
        answer = _run([sys.executable, "-P", "-c", _ASK_JAX], **SHARED_GPU)
        release, platform, devices = json.loads(answer.splitlines()[-1])
    except LongreinError as error:
        fix = "Unset JAX_PLATFORMS." if os.environ.get("JAX_PLATFORMS") else "Install Longrein again in a new venv."
        return Finding("devices", "failed", f"JAX does not run: {error}", fix)
    if platform != "cpu":
        return Finding("devices", "ok", f"JAX {release} uses {', '.join(devices)}.")
    try:
        listing = _run(["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"])
    except LongreinError:
        listing = ""
    driver, _, gpu = listing.partition("\n")[0].partition(", ")
    if not gpu and declared_gpus:
        fix = "Install NVIDIA's driver and give the container the GPU, or start Ray there with --num-gpus=0."
        return Finding("devices", "failed", "Ray counts a GPU here, but nvidia-smi finds none.", fix)
    if not gpu:
        return Finding("devices", "ok", f"JAX {release} uses the CPU; nvidia-smi finds no GPU.")
    for name, hiding in (("JAX_PLATFORMS", ("cpu",)), ("CUDA_VISIBLE_DEVICES", ("", "-1"))):
        if os.environ.get(name) in hiding:
            return Finding("devices", "warning", f"{name} hides the {gpu} from JAX.", f"To use it, unset {name}.")
    cuda = 13 if int(driver.partition(".")[0]) >= 580 else 12  # The oldest driver that runs CUDA 13.
    fix = f'pip install "jax[cuda{cuda}]=={release}"'
    return Finding("devices", "failed", f"JAX does not see the {gpu} (driver {driver}), so it uses the CPU.", fix)


def _run(command: list[str], **variables: str) -> str:
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LongreinError(str(error)) from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        raise LongreinError(errors[-1] if errors else f"exit code {done.returncode}")
    return done.stdout.strip()


def check_rendering() -> Finding:
    search = find_backend()
    asked = os.environ.get("MUJOCO_GL", "").lower().strip()
    try:
        _run([sys.executable, "-P", "-c", "import mujoco"])
    except LongreinError as error:
        fix = "Unset MUJOCO_GL." if asked else "Install Longrein again in a new venv."
        return Finding("rendering", "failed", f"MuJoCo does not load: {error}", fix)
    if search.backend:
        return Finding("rendering", "ok", f"OpenGL draws through {search.backend.name}.")
    cause = f"MUJOCO_GL={asked} gives no OpenGL" if asked else "No OpenGL backend works"
    reasons = "".join(f"\n{name}: {reason}" for name, reason in search.failures.items())
    fix = "Unset MUJOCO_GL." if asked else "On Debian or Ubuntu: apt-get install libegl1 libgl1 libgl1-mesa-dri"
    return Finding("rendering", "warning", f"{cause}, so MuJoCo videos are ray cast, without textures.{reasons}", fix)


def check_storage(folder: Location | None, stack: ExitStack) -> tuple[Finding, Location | None]:
    """Try the calls that a run makes. Also gives a file for the workers to read, which `stack` removes."""
    if folder is None:
        return Finding("storage", "skipped", "Name a folder or URI with --storage."), None
    scratch, content = folder / f"longrein-doctor-{uuid.uuid4().hex}", os.urandom(64)
    marker = scratch / "run" / "file"
    try:
        if folder.is_local:
            path = Path(folder.path)
            for new in reversed(list(takewhile(lambda part: not os.path.lexists(part), [path, *path.parents]))):
                stack.callback(_remove_if_empty, new)
        with locked(marker.parent):
            marker.write_bytes(content[:32])
            marker.append_bytes(content[32:])
            is_read = marker.read_bytes(limit=64) == content and marker.stat()[0] == 64
            is_listed = scratch.children() == [marker.parent] and marker in marker.parent.children()
        scratch.remove()  # Training prunes old checkpoints, so it needs this right too.
        if not (is_read and is_listed) or marker.exists():
            raise LongreinError(f"{folder} does not give back what was written to it.")
        marker.write_bytes(content)
        stack.callback(scratch.remove)
    except LongreinError as error:
        fix = {
            "": "Name a folder that you may write to, on a disk with room.",
            "s3": "Check the bucket, the credentials, AWS_REGION and, for other servers than AWS, AWS_ENDPOINT_URL.",
            "gs": "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS.",
        }[folder.scheme]
        return Finding("storage", "failed", str(error), fix), None
    return Finding("storage", "ok", f"{folder} can be locked, written, read, listed and pruned."), marker


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def check_cluster(address: str | None, marker: Location | None) -> list[Finding]:
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            chatter_to(Path(scratch, "ray.log")),
            connect(address) as embedded,
        ):
            return _ask_nodes(embedded, marker)
    except (LongreinError, RuntimeError) as error:  # Ray raises the second for a cluster of another version.
        fix = (
            "Check the address with `ray status`, and RAY_AUTH_TOKEN if the cluster has a token."
            if address or os.environ.get("RAY_ADDRESS")
            else "Check that RAY_TMPDIR, or else /tmp, is a short path that can be written and has room."
        )
        return [Finding("cluster", "failed", str(error), fix)]


def _ask_nodes(embedded: bool, marker: Location | None) -> list[Finding]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes, resources = [node for node in ray.nodes() if node["Alive"]], ray.cluster_resources()
    task, release = ray.remote(num_cpus=0, max_retries=0)(_examine_node), version("longrein")
    answers = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            embedded, node_of(node["Resources"]).gpus, release, marker
        )
        for node in nodes
    ]
    ray.wait(answers, num_returns=len(answers), timeout=_NODE_SECONDS)
    troubles: dict[Finding, list[str]] = {}
    for node, answer in zip(nodes, answers, strict=True):
        try:
            findings = ray.get(answer, timeout=0.1)
        except ray.exceptions.RayError as error:
            detail = f"A task does not run: {str(error).strip().splitlines()[-1]}"
            findings = [Finding("cluster", "failed", detail, "Install the same Longrein and Python on every node.")]
        for finding in findings:
            if finding.state != "ok":
                troubles.setdefault(finding, []).append(node["NodeManagerAddress"])
    size = f"{resources.get('CPU', 0):g} CPUs and {sum(node_of(node['Resources']).gpus for node in nodes):g} GPUs"
    detail = f"The embedded Ray starts, with {size}." if embedded else f"Joined {len(nodes)} node(s) with {size}."
    return [
        Finding("cluster", "ok", detail),
        *(replace(finding, detail=f"On {', '.join(hosts)}: {finding.detail}") for finding, hosts in troubles.items()),
    ]


def _examine_node(embedded: bool, gpus: float, release: str, marker: Location | None) -> list[Finding]:
    if embedded:  # It is the machine that was just checked.
        return []
    findings = [check_rendering(), *([check_devices(gpus)] if gpus else [])]
    if version("longrein") != release:
        detail = f"Longrein is {version('longrein')}, not {release}."
        findings.append(Finding("cluster", "failed", detail, "Install the same Longrein on every node."))
    try:
        if marker:
            marker.read_bytes()
    except LongreinError:
        fix = "Use a disk that every node mounts, or an s3:// or gs:// URI with credentials on every node."
        findings.append(Finding("storage", "failed", "Workers cannot read what this machine wrote.", fix))
    return findings
