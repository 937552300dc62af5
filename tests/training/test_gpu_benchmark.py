"""benchmarks/gpu.py is for machines that these tests never see, so they keep it working on a CPU."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import longrein
from longrein_training.configure.keys import dotted
from longrein_training.configure.resolve import resolve

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/gpu.py")


@pytest.mark.slow
def test_the_tiny_case_passes_through_every_stage():
    printed = subprocess.run([sys.executable, SCRIPT, "--tiny"], stdout=subprocess.PIPE, text=True, check=True).stdout
    table = dict(
        line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith(("| R", "| C", "| S"))
    )
    assert [result for row, result in table.items() if row.startswith("Res")] == ["exact"] * 4
    assert int(table["Copies in an iteration, host-to-device"]) > 0
    assert int(table["Steps/s on the CPU"].replace(",", "")) > 0


def test_a_state_that_has_moved_on_is_not_called_exact(tmp_path):
    benchmark = runpy.run_path(SCRIPT)
    with longrein.Trainer(benchmark["TINY"]) as trainer:
        trainer.save(tmp_path / "before")
        trainer.step()
        assert benchmark["difference"](trainer, tmp_path / "before").startswith("differs")


def test_the_full_cases_have_valid_settings():
    benchmark = runpy.run_path(SCRIPT)
    cases = [
        *benchmark["CASES"].values(),
        benchmark["playground_case"]("Go1Getup"),
        *benchmark["go1_cases"](3).values(),
    ]
    assert {resolve(dotted(case.settings)).algo for case in cases} == {"ppo", "sac"}
