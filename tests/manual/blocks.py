"""The fenced blocks of the manual's pages, and running them as a reader would, but for fewer steps."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from pydantic import TypeAdapter

from commands import is_listening, wait_for
from longrein_training.settings.fields import Count

ROOT = Path(__file__).parents[2]
SERVER_PORTS = {"longrein serve": 8000, "longrein view": 8080, "tensorboard": 6006}
# A block that starts with one of these is run by what stands beside it.
RUN_ELSEWHERE = {
    "make ": ".ci/run",
    "pip install": ".ci/wheel",
    "python benchmarks/gpu.py": "tests/training/test_gpu_benchmark.py",
    "sbatch": "tests/systems/test_slurm.py",
    "kubectl": "tests/systems/test_kubernetes.py",
}
SHORTER, DEFAULT_STEPS = 200, 2000
SHORTER_IN_PYTHON = 20  # A snippet may read a return, so an episode must end.


def blocks_of(page):
    """Each is (language, text). A text block only shows output."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in found if block[0] != "text"]


def is_from_an_example(text):
    def unindented(code):
        return re.sub(r"(?m)^ +", "", code)

    return any(unindented(text) in unindented(file.read_text()) for file in (ROOT / "examples").glob("*.*"))


def shortened(text):
    def fewer(match):
        shorter = SHORTER_IN_PYTHON if match[1] == '"steps": ' else SHORTER
        return f"{match[1]}{TypeAdapter(Count).validate_python(match[2]) // shorter}"

    text = re.sub(r'(\bsteps=|"steps": |evaluate\.every=)(\d[\d_.e]*[kM]?)', fewer, text)
    return re.sub(r"longrein train (?!.*steps=)[^#\n]*", lambda line: f"{line[0]} steps={DEFAULT_STEPS} ", text)


def as_one_class(snippets):
    """The first begins a class, and the others are more of its body."""
    return snippets[0] + "".join("\n" + textwrap.indent(snippet, "    ") for snippet in snippets[1:])


class Reader(ExitStack):
    """Follows a page in a folder. A server stays up until the page ends."""

    def __init__(self, folder, variables=None):
        super().__init__()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.env = folder, {**os.environ, **(variables or {}), "HOME": str(folder.parent), "PATH": path}

    def follow(self, blocks):
        for language, text in blocks:
            if not text.startswith(tuple(RUN_ELSEWHERE)) and not is_from_an_example(text):
                {"sh": self.shell, "python": self.python, "yaml": self.experiment}[language](text)

    def shell(self, text):
        for port, lines in groupby(shortened(text).splitlines(), _port_of):
            if port:
                self._serve(*lines, port)
            else:
                self.run("bash", "-ec", "\n".join(lines))

    def python(self, text):
        self.run("python", "-c", shortened(text))

    def experiment(self, text):
        (self.folder / "experiment.yaml").write_text(text)
        self.shell("longrein train experiment.yaml --out runs/experiment")

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _serve(self, line, port):
        assert not is_listening(port), f"The port {port} is taken."
        log = self.folder / f"{port}.log"
        with log.open("w") as output:
            server = subprocess.Popen(
                ["bash", "-c", f"exec {line}"], cwd=self.folder, env=self.env, stdout=output, stderr=output
            )
        self.callback(server.wait, 60)
        self.callback(server.send_signal, signal.SIGTERM)
        wait_for(lambda: server.poll() is not None or (is_listening(port) and f":{port}" in log.read_text()))
        assert server.poll() is None, log.read_text()


def _port_of(line):
    return next((port for command, port in SERVER_PORTS.items() if line.startswith(command)), None)
