import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_policy.exporters.summary import summarize, summary_text
from longrein_policy.file import describe, from_bytes, to_bytes
from longrein_policy.inputs import Input
from longrein_policy.robot import Actuator, Part, Robot, lay_out
from longrein_serving.served import Served
from policies import random_policy, six_joints

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_file_keeps_every_digit_of_the_robot():
    policy = from_bytes(to_bytes(random_policy(robot=six_joints())), "policy")
    assert policy.robot == six_joints()
    assert policy.robot.actuators[1].offset == 1 / 7


def test_a_robot_is_only_one_more_key_of_format_1_so_that_older_readers_still_run_the_policy():
    policy = from_bytes((FIXTURES / "policy-v1-robot.safetensors").read_bytes(), "policy")
    assert policy.robot == six_joints()
    description = describe(policy)
    del description["robot"]
    assert description == describe(replace(policy, robot=None))
    assert description["format_version"] == 1


def test_a_released_file_of_format_2_gives_its_actions_and_its_robot():
    data = (FIXTURES / "policy-v2.safetensors").read_bytes()
    policy, expected, state = from_bytes(data, "policy"), json.loads((FIXTURES / "policy-v2.json").read_text()), None
    for observation, action in zip(expected["observations"], expected["actions"], strict=True):
        given, state = policy.step(observation, state)
        np.testing.assert_allclose(given, action, atol=1e-5)
    assert (policy.history, summarize(policy)["robot"]) == (3, expected["robot"])


def test_format_3_keeps_what_the_inputs_measure_the_held_joints_and_an_uneven_force_range():
    policy = from_bytes((FIXTURES / "policy-v3.safetensors").read_bytes(), "policy")
    assert policy.robot.actuators[0].force_range == (-3, 2)
    assert (policy.robot.held[0].joint, policy.robot.observation[1].period) == ("neck", 0.5)
    assert "held    neck" in summary_text(policy)
    for robot in (Robot(held=policy.robot.held), Robot(observation=policy.robot.observation)):
        assert describe(random_policy(robot=robot))["format_version"] == 3  # An older reader would call it damaged.


def test_declared_parts_take_the_places_of_the_inputs_with_their_names():
    declared = [Part("down", 0, 3, measures="gravity"), Part("for the critic", 0, 9)]
    parts = lay_out((Input((2,), ("other",)), Input((3,), ("down",))), declared)
    assert parts == (Part("other", 0, 2), Part("down", 2, 3, measures="gravity"))


def test_inspect_and_the_server_show_joints_and_places():
    policy = random_policy(robot=six_joints())
    lines = [line.split() for line in summary_text(policy).splitlines()]
    assert ["1", "joint", "1", "position", "0.333333", "0.142857", "-2", "35", "0.5", "23.7"] in lines
    assert ["gyro", "0", "3", "0.25"] in lines
    robot = Served.load("arm", to_bytes(policy)).describe()["robot"]
    assert robot == summarize(policy)["robot"]
    assert (robot["actuators"][1]["offset"], robot["observation"][1]["start"]) == (1 / 7, 3)


def test_the_inputs_are_the_parts_unless_the_robot_names_others():
    policy = random_policy((Input((2, 2), ("z",)), Input((3,), ("a",))), robot=Robot(six_joints().actuators))
    parts = summarize(policy)["robot"]["observation"]
    assert [(part["name"], part["start"], part["size"]) for part in parts] == [("z", 0, 4), ("a", 4, 3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Robot(six_joints().actuators[:5]), "5 joints, but the action has 6"),
        (lambda: Robot((), [Part("gyro", 15, 3)]), "18 values, but the inputs have 17"),
        (lambda: Robot((), [Part("a", 0, 3), Part("b", 2, 1)]), "overlap"),
        (lambda: Part("gyro", 0, 3, [1]), "3 values, but 1 scales"),
        (lambda: Actuator("knee", "position", np.nan, 0), "scale must be a finite number"),
        (lambda: Actuator("knee", "position", 1, 0, stiffness="35"), "stiffness must be a finite number"),
        (lambda: Actuator("knee", "position", 1, 0, 2, 1), "minimum above"),
        (lambda: Part("gyro", 0, 3, measures="spin"), "needs a known quantity"),
        (lambda: Part("angles", 0, 3, measures="joint_position"), "needs one joint for each value"),
        (lambda: Part("stick", 0, 3, measures="command"), "needs a range"),
        (lambda: Part("phase", 0, 2, measures="clock"), "needs a period"),
        (lambda: Robot(held=six_joints().actuators), "scale of 0"),
        (lambda: Actuator("knee", "muscle", 1, 0), "Unknown kind of control"),
    ],
)
def test_a_robot_that_does_not_fit_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        random_policy(robot=make())
