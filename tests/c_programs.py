"""Building an exported policy into a program, and playing episodes through it."""

import shutil
import subprocess

import numpy as np
import pytest

import longrein
from longrein_policy.file import to_bytes

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Wdouble-promotion", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# For each observation on stdin it writes the step's result, then the action. Its exit code is the self-test's.
PLAYER = """
#include <stdio.h>
#include "policy.h"

int main(void) {
    policy_state state;
    float observation[POLICY_INPUTS], answer[1 + POLICY_ACTIONS] = {0};
    policy_reset(&state);
    while (fread(observation, sizeof observation, 1, stdin)) {
        answer[0] = (float)policy_step(&state, observation, answer + 1);
        fwrite(answer, sizeof answer, 1, stdout);
    }
    return policy_self_test();
}
"""


def export_c(policy, folder, name="policy.c"):
    (folder / "policy.safetensors").write_bytes(to_bytes(policy))
    longrein.export(folder / "policy.safetensors", folder / name)
    return folder / name


def compile_c(compiler, *arguments):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed.")
    standard = "-std=c++11" if compiler.endswith("++") else "-std=c99"
    built = subprocess.run([compiler, standard, *WARNINGS, *arguments], capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, ""), built.stderr


def build(source, main=PLAYER, compiler="gcc", flags=()):
    (source.parent / "main.c").write_text(main)
    program = source.parent / "program"
    compile_c(compiler, *flags, source.parent / "main.c", source, "-lm", "-o", program)
    return program


def play_c(program, rows):
    """Each step's result and action, for rows of raw inputs side by side."""
    # The leak check has nothing to find without a heap, and it cannot run in some containers.
    played = subprocess.run(
        [program], input=np.float32(rows).tobytes(), capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert (played.returncode, played.stderr) == (0, b"")
    answers = np.frombuffer(played.stdout, np.float32).reshape(len(rows), -1)
    return answers[:, 0].astype(int).tolist(), answers[:, 1:]
