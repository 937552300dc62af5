"""The schedules of the learning rate, and the watch on PPO's KL divergence."""

import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_training.learning_rate import LearningRate
from trainers import advance, assert_same_state, restored, saved, settings, trainer

PPO = "env=Pendulum-v1 num_envs=8 ppo.rollout=16 ppo.minibatch=32 ppo.epochs=4 network.hidden=16"


@pytest.mark.parametrize(
    ("lr", "kls", "expected"),
    [
        (3e-3, [0.041], 2e-3),
        (2e-3, [0.009], 3e-3),
        (2e-3, [0.011, 0.039], 2e-3),
        (1e-3, [1] * 30, 1e-5),
        (1e-3, [0] * 30, 1e-2),
        (0.5, [0, 0], 0.5),
        (0, [1, 0], 0),
    ],
)
def test_an_adaptive_rate_moves_when_the_kl_is_off_by_a_factor_of_two(lr, kls, expected):
    rate = LearningRate(settings(f"{PPO} lr_schedule=adaptive ppo.target_kl=0.02 lr={lr}"))
    for kl in kls:
        rate.observe({"kl": kl})
    assert rate.at(0) == pytest.approx(expected)


@pytest.mark.usefixtures("optimized")
def test_it_brings_a_wild_kl_to_its_target_where_a_constant_rate_earns_one_warning():
    adaptive, constant = (
        advance(trainer(f"{PPO} lr=0.05 ppo.target_kl=0.001 steps=5120 lr_schedule={name}"))
        for name in ("adaptive", "constant")
    )
    assert 0.0005 < np.median([row["kl"] for row in adaptive.history.rows[-10:]]) < 0.002
    assert adaptive.told == []
    (warning,) = constant.told
    assert "far above the 0.001 of 'ppo.target_kl'" in warning
    assert "lr_schedule=adaptive" in warning


def test_a_resume_goes_on_with_the_adapted_rate_unless_it_gives_another(tmp_path):
    text = f"{PPO} lr_schedule=adaptive steps=1024"
    unbroken = advance(trainer(f"{text} lr=1e-4"), 512)
    checkpoint = saved(unbroken, tmp_path / "half")
    resumed = advance(restored(trainer(f"{text} lr=1e-4"), checkpoint))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))
    assert resumed.history.rows[-1]["lr"] > 1e-3
    assert restored(trainer(f"{text} lr=2e-4"), checkpoint).step()["lr"] == 2e-4


@pytest.mark.parametrize(("given", "advice"), [("algo=sac", "Use algo=ppo"), ("engine=rllib", "engine=jax")])
def test_it_is_refused_where_no_kl_is_measured(given, advice):
    with pytest.raises(InputError, match=f"lr_schedule=adaptive.*{advice}"):
        settings(f"env=Pendulum-v1 lr_schedule=adaptive {given}")


def test_it_is_refused_where_the_only_gradient_step_follows_the_measurement():
    one_epoch = f"{PPO} lr_schedule=adaptive ppo.epochs=1"
    assert settings(f"{one_epoch} ppo.minibatch=64").lr_schedule == "adaptive"
    with pytest.raises(InputError, match="two gradient steps"):
        settings(f"{one_epoch} ppo.minibatch=65")
