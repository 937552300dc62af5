"""The README's headline, with the whole preset. It takes a few minutes of CPU time."""

import pytest

import longrein


@pytest.mark.timeout(1800)
def test_the_go1_learns_to_follow_its_commands(tmp_path):
    with longrein.Trainer({"env": "longrein.robots:Go1Walk"}, seed=102) as trainer:
        while not trainer.done:
            trainer.step()
        trainer.save(tmp_path / "trained")
    assert_walks(tmp_path / "trained", tmp_path / "eval")


def assert_walks(source, out):
    (score,) = longrein.evaluate(source, out, vary={"push": [0]}, episodes=40, videos=0, seed=10_000).conditions
    # Standing still has errors of about 0.5 m/s and 0.45 rad/s.
    assert score.metrics["tracking_error"] < 0.14
    assert score.metrics["yaw_error"] < 0.12
    assert score.termination_rate <= 0.1
