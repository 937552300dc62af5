import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import longrein
from c_programs import SANITIZERS, build, compile_c, export_c, play_c
from longrein_policy.exporters.c import source
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_policy.layers import ACTIVATIONS, Activation, Dense
from longrein_policy.policy import Policy
from longrein_policy.probes import episode_actions, with_own_probes
from longrein_policy.robot import Actuator, Part, Robot
from policies import every_part, random_policy, six_joints

BAD_OBSERVATION, OVERFLOW, WRONG_ACTION = 1, 2, 3


def unbounded(size):
    return BoxHead("clip", np.full(size, -np.inf), np.full(size, np.inf))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", [["-O3"], ["-O1", *SANITIZERS]], ids=["optimised", "sanitised"])
def test_every_part_compiles_without_a_warning_and_runs_clean(compiler, flags, tmp_path):
    policy = every_part()
    observations = {name: rows[::-1] for name, rows in policy.probes.observations.items()}
    rows = np.concatenate([rows.reshape(len(rows), -1) for rows in observations.values()], 1)
    results, actions = play_c(build(export_c(policy, tmp_path), compiler=compiler, flags=flags), rows)
    assert not any(results)
    assert np.ptp(actions, axis=0).max() > 0.1
    np.testing.assert_allclose(actions, episode_actions(policy, observations), atol=1e-3)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_an_activation_is_right_to_float32s_last_places_at_any_size(function, tmp_path):
    policy = with_own_probes(Policy((Input((1,)),), None, (Activation(function),), unbounded(1)))
    sizes = np.concatenate([[0], np.logspace(-20, 12, 300), np.linspace(0, 25, 1000)])
    rows = np.float32(np.concatenate([sizes, -sizes]))[:, None]
    results, actions = play_c(build(export_c(policy, tmp_path)), rows)
    assert not any(results)
    np.testing.assert_allclose(actions, ACTIVATIONS[function](np.float64(rows), policy.layers[0].parameter), 1e-6, 1e-6)


@pytest.mark.parametrize("flags", [[], ["-O2", "-ffast-math"]])
def test_a_bad_observation_is_an_error_that_changes_neither_state_nor_action(flags, tmp_path):
    policy = random_policy((Input((1,), ("x",)), Input((), ("mode",), (3,), (5,))), (4,), memory="lstm", history=3)
    bad = [[np.nan, 5], [np.inf, 5], [-np.inf, 5], [0, 4], [0, 8], [0, 5.5]]
    results, actions = play_c(build(export_c(policy, tmp_path), flags=flags), [[1, 5], *bad, [2, 7]])
    assert results == [0, *[BAD_OBSERVATION] * len(bad), 0]
    first, second = episode_actions(policy, {"x": np.array([[1], [2]]), "mode": np.array([5, 7])})
    np.testing.assert_allclose(actions, [first] * (1 + len(bad)) + [second], atol=1e-5)


@pytest.mark.parametrize("function", ["tanh", "relu", "elu", "clip"])
def test_an_overflow_is_an_error_though_an_activation_follows_it(function, tmp_path):
    layers = (Dense([[4], [-4]], [0]), Activation(function))
    policy = with_own_probes(Policy((Input((2,)),), None, layers, BoxHead("clip", [-1], [1])))
    assert play_c(build(export_c(policy, tmp_path)), [[3e38, 3e38]])[0] == [OVERFLOW]


def test_a_saturated_action_stays_inside_float64_bounds(tmp_path):
    policy = with_own_probes(Policy((Input((1,)),), None, (), BoxHead("clip", [-0.1], [0.1], "float64")))
    _, actions = play_c(build(export_c(policy, tmp_path)), [[-5], [5]])
    assert 0.1 - 1e-8 < np.abs(np.float64(actions)).min() <= np.abs(np.float64(actions)).max() <= 0.1


def test_the_self_test_finds_a_changed_weight(tmp_path):
    file = export_c(random_policy(hidden=(4,)), tmp_path)
    file.write_text(re.sub(r"(layer2_bias\[8\] = \{\s+)", r"\g<1>0.05f + ", file.read_text()))
    assert subprocess.run([build(file)], stdin=subprocess.DEVNULL).returncode == WRONG_ACTION


def test_two_policies_link_into_one_c_plus_plus_program_that_reads_the_robot(tmp_path):
    walk = export_c(random_policy(hidden=(4,), robot=six_joints(), control_period=0.02), tmp_path, "go1 walk.c")
    stand = export_c(random_policy(hidden=(4,), head=ChoiceHead((3,)), history=2), tmp_path, "2.c")
    compile_c("gcc", "-c", walk, "-o", tmp_path / "walk.o")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "go1 walk.h"
        #include "2.h"
        int main() {
            const go1_walk_actuator &joint = go1_walk_actuators[1];
            const float scales[] = GO1_WALK_GYRO_SCALE;
            const float values[] = {GO1_WALK_CONTROL_PERIOD, GO1_WALK_ANGLES_START, scales[2], joint.stiffness,
                joint.damping, joint.force_limit, go1_walk_target(&joint, 3), go1_walk_target(&joint, -30)};
            std::printf("%s", joint.joint);
            for (float value : values) std::printf(",%g", double(value));
            return go1_walk_self_test() + policy_2_self_test();
        }""")
    compile_c("g++", tmp_path / "main.cpp", tmp_path / "walk.o", stand, "-o", tmp_path / "program")
    assert subprocess.check_output([tmp_path / "program"]) == b"joint 1,0.02,3,0.25,35,0.5,23.7,1.14286,-2"


def test_names_stay_text(tmp_path):
    names = ['*/ #error "', "/* a\\", "\n#error\r", "??/", "genou é膝\u202e7", "%s{x}$"]
    parts = [Part(name, index, 1) for index, name in enumerate([*names, "a.b", "A_b", "a b 7", "", "1"])]
    robot = Robot([Actuator(name, "force", 1e-60, 0) for name in names], parts)
    main = """
        #include <stdio.h>
        #include "policy.h"
        int main(void) {
            for (int i = 0; i < POLICY_ACTIONS; i++) printf("%s|", policy_actuators[i].joint);
            return policy_self_test();
        }"""
    program = build(export_c(random_policy(hidden=(4,), robot=robot, env=names[0]), tmp_path), main)
    assert subprocess.check_output([program]).decode().split("|")[:-1] == names
    starts = re.findall(r"#define (\w+)_START (\d+)", (tmp_path / "policy.h").read_text())
    assert [int(start) for start in dict(starts).values()] == list(range(len(parts)))


def test_a_header_of_the_users_own_is_kept_and_a_stale_one_does_not_compile(tmp_path):
    (tmp_path / "robot.h").write_text("void walk(void);")
    with pytest.raises(longrein.InputError, match=r"robot\.h is not an exported policy's header"):
        export_c(random_policy(hidden=(4,)), tmp_path, "robot.c")
    assert (tmp_path / "robot.h").read_text() == "void walk(void);"
    assert not (tmp_path / "robot.c").exists()

    old = export_c(random_policy(hidden=(4,)), tmp_path).with_suffix(".h").read_text()
    file = export_c(random_policy(hidden=(4,), seed=1), tmp_path)
    file.with_suffix(".h").write_text(old)
    with pytest.raises(AssertionError, match="belongs to another policy"):
        compile_c("gcc", "-fsyntax-only", file)


def test_what_c_cannot_hold_is_refused(tmp_path, monkeypatch):
    policy = random_policy(hidden=(4,))
    cases = {
        "cannot hold exactly": random_policy(hidden=(4,), head=ChoiceHead((3,), start=(2**24,))),
        "longer than the limit of 1,000": replace(policy, robot=Robot((), [Part("x" * 1001, 0, 1)])),
    }
    for message, unfit in cases.items():
        with pytest.raises(longrein.InputError, match=message):
            export_c(unfit, tmp_path)
    with pytest.raises(longrein.InputError, match="Leave out quotes"):
        export_c(policy, tmp_path, 'a"b.c')
    monkeypatch.setattr(source, "MAX_PARAMETERS", 100)
    with pytest.raises(longrein.InputError, match="has 102 parameters"):
        export_c(policy, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.safetensors"]
