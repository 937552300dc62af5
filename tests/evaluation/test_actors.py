"""The Ray actors of periodic evaluations."""

import os
import time

import pytest

from commands import wait_for
from evaluation.kit import has_ended
from longrein_cluster.runtime.connect import connect


@pytest.mark.ray
def test_an_actor_is_reused_and_ends_when_it_is_idle_or_cancelled_and_a_crash_is_tried_twice(ray_address, monkeypatch):
    with connect(ray_address):
        from longrein_cluster import actors

        pool = actors.actor_pool(1)
        first = pool.submit(os.getpid).result()
        assert pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ""
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        with monkeypatch.context() as patch:
            patch.setattr(actors, "_IDLE_SECONDS", 0)
            assert pool.submit(os.getpid).result() == first
        wait_for(lambda: has_ended(first))

        assert str(pool.submit(os._exit, 1).exception()) == "Its process was lost 2 times."
        last = pool.submit(os.getpid).result()
        wait_for(pool.submit(time.sleep, 600).running)
        pool.shutdown(wait=False, cancel_futures=True)
        wait_for(lambda: has_ended(last))
