"""The setting `stages`."""

import pytest

import longrein
from launches_without_ray import TINY, working_in
from longrein_base.errors import InputError
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import in_stage, resolve
from trainers import advance, assert_same_state, saved, trainer

CART = {"env": "toy_tasks:Cart", "steps": 160} | TINY
SAC = {"algo": "sac", "sac": {"rollout": 16, "warmup": 32, "batch": 8, "buffer": 200}}
EASY = {"env_kwargs.spare_mass": 2, "lr_schedule": "constant"}
STAGES = [{"until": 50, **EASY}, {"until": 96, "env_kwargs.spare_mass": 2, "lr": 0.01}]
JOYSTICK = {"env": "playground:Go1JoystickFlatTerrain"}


@pytest.mark.parametrize("given", [CART, CART | SAC | {"shards": 2, "overlap": True}], ids=["ppo", "sac-overlap"])
def test_stages_give_the_bits_of_resuming_by_hand_also_after_a_stop(given, tmp_path):
    staged = resolve(dotted(given | {"stages": STAGES}))
    unbroken = trainer(staged)
    stops = [saved(advance(unbroken, steps), tmp_path / f"staged-{steps}") for steps in (64, 96, 160)]
    assert [stop.manifest["stages"] for stop in stops] == [[], [], [[96, ["env_kwargs"]]]]

    checkpoint = None
    for changes, steps in [(EASY, 64), ({"env_kwargs.spare_mass": 2, "lr": 0.01}, 96), ({}, 160)]:
        by_hand = trainer(resolve(dotted(given | changes)))
        if checkpoint:
            by_hand.restore(checkpoint)
        checkpoint = saved(advance(by_hand, steps), tmp_path / f"by-hand-{steps}")
    assert_same_state(checkpoint, stops[-1], but=("history/",))

    resumed = trainer(staged)
    resumed.restore(stops[1])
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), stops[-1])


def test_a_run_keeps_each_stages_last_checkpoint_and_a_resume_within_one_sees_no_edit(tmp_path, capsys):
    with working_in(tmp_path):
        longrein.train(CART | {"steps": 32, "stages": [{"until": 64, **EASY}], "checkpoint.keep": 1}, tmp_path / "run")
        (trial,) = longrein.resume(tmp_path / "run", {"steps": 128}).trials
    (stage,) = trial.stages
    assert longrein.load_policy(stage.checkpoint).origin["steps"] == stage.steps == 64
    assert longrein.load_policy(stage.checkpoint).env_kwargs == {"spare_mass": 2}
    assert longrein.load_policy(trial.policy).env_kwargs == {}
    told = capsys.readouterr().err
    assert "The last of the `stages` has ended." in told
    assert told.count("has changed") == 1


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"lr": 1}], "each stage needs the step at which it ends"),
        ([{"until": "2k"}, {"until": 1000}], "must be above that of the one before"),
        ([{"until": 9, "ppo.entropi": 1}], "In stage 1 .* Did you mean 'ppo.entropy'"),
        ([{"until": 9}, {"until": 99, "lr": -1}], "In stage 2 .* 'lr' cannot be '-1'"),
        ([{"until": 9, "network.hidden": [4]}], "A stage cannot change 'network.hidden'"),
        ([{"until": 9}, {"until": 99, "env_kwargs.sensors": 2}], "In stage 2 .* change the environment's spaces"),
        ([{"until": 9, "env_kwargs.wind": 2}], "(?s)In stage 1 .*wind"),
    ],
)
def test_a_wrong_stage_is_refused_before_training(stages, message, tmp_path):
    with working_in(tmp_path), pytest.raises(InputError, match=message):
        longrein.train(CART | {"stages": stages}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_presets_stages_yield_to_the_users_settings_and_to_a_trained_actor():
    def first_stage(given):
        flat = flat_settings(in_stage(resolve(dotted(JOYSTICK | given)), 0))
        return flat["ppo.entropy"], flat.get("env_kwargs.command_config")

    assert first_stage({}) == (0.025, {"a": [0.6, 0.3, 0.6]})
    assert first_stage({"ppo.entropy": 0.5}) == (0.5, {"a": [0.6, 0.3, 0.6]})
    assert first_stage({"env_kwargs": {"command_config": {"a": [1, 1, 1]}}}) == (0.025, {"a": [1, 1, 1]})
    assert first_stage({"sweep.params.ppo.entropy": [0, 1]})[0] == 0.007
    assert first_stage({"init_from": "trained"}) == first_stage({"stages": []}) == (0.007, None)


@pytest.mark.parametrize("share", [1e-9, 0.1, 1, 2])
def test_a_short_run_shortens_a_presets_stages_and_so_comes_to_the_task_itself(share):
    whole = resolve(JOYSTICK)
    given = resolve(JOYSTICK | {"steps": max(1, round(share * whole.steps))})
    expected = [stage["until"] * min(share, 1) for stage in whole.stages]
    assert [stage["until"] for stage in given.stages] == pytest.approx(expected, abs=2)
