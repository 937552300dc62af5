"""A closed Trainer leaves no thread behind."""

import psutil
import pytest

import longrein
from commands import wait_for


@pytest.mark.parametrize("given", [{"env": "toy_physics:Slide", "physics": "native"}, {"env": "Hopper-v5"}])
def test_a_closed_trainer_leaves_none_of_the_simulators_threads(given, monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    monkeypatch.setattr("longrein_training.process.usable_cpus", lambda: 40)
    tiny = {"num_envs": 40, "ppo.rollout": 2, "ppo.epochs": 1, "network.hidden": [4], "resources.cpus": 40}
    with longrein.Trainer(given | tiny) as trainer:
        trainer.step()
        while_open = threads()
    wait_for(lambda: len(while_open - threads()) >= 39, timeout=20)  # The caller's own thread is the fortieth.
    assert trainer.policy().origin["steps"] == 80
