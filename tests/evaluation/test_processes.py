"""The executor of local processes, with calls that need no environment."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import wait_for
from evaluation.kit import has_ended
from longrein_experiments.evaluation.pool import WorkerLost
from longrein_experiments.evaluation.processes import local_pool


def test_a_crash_costs_only_its_own_call_and_ends_the_simulator_that_it_forked(tmp_path):
    def crash():
        import multiprocessing

        simulator = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        simulator.start()
        with (tmp_path / "simulators").open("a") as file:
            print(simulator.pid, file=file)
        os._exit(7)

    def outlast():
        (tmp_path / "started").touch(exist_ok=False)
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with local_pool(2, attempts=2) as executor:
        other, crashed = executor.submit(outlast), executor.submit(crash)
        error = crashed.exception()
        (tmp_path / "go").touch()
        assert other.result() == ""
    assert isinstance(error, WorkerLost)
    assert str(error) == "Its process was lost 2 times, last with exit code 7."
    first, second = map(int, (tmp_path / "simulators").read_text().split())
    wait_for(lambda: has_ended(first) and has_ended(second))


def test_a_process_is_used_again_and_cancelling_ends_it_in_the_middle_of_a_call(tmp_path):
    executor = local_pool(1)
    pid = executor.submit(os.getpid).result()
    with pytest.raises(ZeroDivisionError):
        executor.submit(divmod, 1, 0).result()
    assert executor.submit(os.getpid).result() == pid
    executor.submit(lambda: ((tmp_path / "started").touch(), time.sleep(600)))
    waiting = executor.submit(os.getpid)
    wait_for((tmp_path / "started").exists)
    executor.shutdown(cancel_futures=True)
    assert waiting.cancelled()
    assert has_ended(pid)


def test_the_users_script_is_not_imported_again(tmp_path):
    script = Path(tmp_path, "script.py")
    script.write_text("""
from longrein_experiments.evaluation.processes import local_pool
print("imported", flush=True)
with local_pool(1) as executor:
    print(executor.submit(abs, -3).result())
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("imported\n3\n", "")
