"""Finds an OpenGL backend that works.

Each is tried in a process of its own: a bad driver can crash its caller, and PyOpenGL is tied for good to the first
platform that it loads.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

BACKENDS = ("egl", "osmesa", "glfw", "cgl")
_OFF = ("disable", "disabled", "off", "false", "0")  # MuJoCo's own words.
_EGL_VENDOR_FOLDERS = ("/etc/glvnd/egl_vendor.d", "/usr/share/glvnd/egl_vendor.d")


@dataclass(frozen=True)
class Backend:
    name: str  # One of BACKENDS, which is also MuJoCo's module for it.
    variables: Mapping[str, str]  # To set before that module is imported.


@dataclass(frozen=True)
class Search:
    backend: Backend | None
    failures: Mapping[str, str]  # Why each backend that was tried before it does not work.


def candidates(gpu: bool) -> list[Backend]:
    """List the backends to try, in order: the user's choice, or else the platform's headless backends."""
    asked = os.environ.get("MUJOCO_GL", "").lower().strip()
    if asked in _OFF:
        return []
    names = {"linux": ["egl", "osmesa"], "darwin": ["cgl"]}.get(sys.platform, ["glfw"])
    if asked in BACKENDS:
        names = [asked]  # Importing MuJoCo has tied PyOpenGL to it already.
    backends = []
    for name in names:
        variables = {"MUJOCO_GL": name} | ({"PYOPENGL_PLATFORM": name} if name in ("egl", "osmesa") else {})
        if name == "egl" and not gpu and asked != "egl":
            # NVIDIA's EGL driver ignores CUDA_VISIBLE_DEVICES, so it has to be hidden instead.
            vendors = [path for folder in _EGL_VENDOR_FOLDERS for path in sorted(Path(folder).glob("*.json"))]
            variables["__EGL_VENDOR_LIBRARY_FILENAMES"] = ":".join(str(v) for v in vendors if "nvidia" not in v.name)
        backends.append(Backend(name, variables))
    return backends


@cache
def find_backend(gpu: bool = False) -> Search:
    """Find the first backend that draws a test scene. Without `gpu`, NVIDIA's devices are left alone."""
    failures = {}
    for backend in candidates(gpu):
        try:
            trial = subprocess.run(
                [sys.executable, "-P", "-m", "longrein_training.rendering.opengl", backend.name],
                env={**os.environ, **backend.variables},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=120,
            )
        except subprocess.TimeoutExpired:
            failures[backend.name] = "it hangs"
            continue
        if trial.returncode == 0:
            return Search(backend, failures)
        failures[backend.name] = trial.stdout.strip() or f"it crashes (exit code {trial.returncode})"
    return Search(None, failures)
