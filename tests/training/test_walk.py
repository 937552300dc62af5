"""Walk and GetUp, on robots that the tests make, and on Unitree's where they are at hand."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

import longrein
from longrein.robots import GetUp, Walk, gravity_direction
from longrein_base.errors import InputError
from longrein_training.configure.resolve import validate
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.envs.mujoco.mirror import check_mirror
from longrein_training.envs.mujoco.runner import TaskRunner
from toy_robots import BIPED_POSE, biped, quadruped, with_fixed

ROOT = Path(__file__).parents[2]
UNITREE = ROOT.parent / "shared/robots"


@pytest.fixture
def dog(tmp_path):
    (tmp_path / "dog.xml").write_text(quadruped())
    return {"model": str(tmp_path / "dog.xml"), "kp": 40, "kd": 1}


@pytest.fixture
def human(tmp_path):
    (tmp_path / "human.urdf").write_text(biped())
    return {"model": str(tmp_path / "human.urdf"), "pose": BIPED_POSE, "kp": 300, "kd": 8}


def started(task, count=1, training=False):
    runner = TaskRunner(task, count, 1, training)
    runner.dry_run()
    runner.start_episodes(np.arange(count), np.random.default_rng(0))
    return runner


def hold_still(runner, task, steps):
    return [runner.advance(np.zeros((runner.sim.nsim, *task.action_space.shape))) for _ in range(steps)][-1]


def test_a_quadruped_is_found_in_its_scene(dog):
    task = Walk(**dog)
    assert (task.anatomy.trunk, task.model.nq, task.gait.tolist()) == ("chassis", 19, [0, 0.5, 0.5, 0])
    assert task.height == pytest.approx(0.4 * np.cos(0.7) + 0.02)
    assert [task.joints.names[index] for index in task.folding.nonzero()[0]] == [f"{leg}_knee" for leg in "abcd"]
    assert task.twins[0][:3].tolist() == [3, 4, 5]
    assert (task.twins[1] == 1).all()  # Its right roll joints turn the other way.
    assert {servo.force_limit for servo in task.joints.declared_robot().actuators} == {30}


def test_a_biped_in_a_urdf_drives_its_legs_and_welds_only_what_is_light(human):
    task = Walk(**human | {"kp": {"waist": 900, ".*": 300}})
    robot = task.joints.declared_robot()
    assert (len(robot.actuators), task.welded, robot.actuators[0].force_limit) == (8, ["neck"], 80)
    assert (task.model.nv, Walk(**human, simplify=False).model.nv) == (15, 16)
    assert [(servo.joint, servo.stiffness) for servo in robot.held] == [("waist", 900), ("neck", 300)]


def test_the_fold_that_is_rewarded_lifts_a_bipeds_foot_straight_and_level(human):
    task = Walk(**human)
    sim, fold = started(task, 2).sim, task.anatomy.fold(task.anatomy.feet[0], task.joints.names, task.lift)
    sim.qpos[:, :7] = 0, 0, 1, 1, 0, 0, 0
    task.joints.reset(sim, np.arange(2), np.outer([0, 1], fold))
    sim.step(nstep=1)
    sim.finish_step()
    (left, right), (lifted, same) = task.feet.position(sim)
    np.testing.assert_allclose([lifted - left, same - right], [[0, 0, task.lift], [0, 0, 0]], atol=0.01)


@pytest.mark.parametrize("robot", ["dog", "human"])
def test_the_simplified_robot_stands_as_the_makers_does(robot, request):
    heights = []
    for simplify in (True, False):
        task = Walk(**request.getfixturevalue(robot), simplify=simplify, command=[0, 0, 0], payload=0, friction=1)
        runner = started(task)
        assert not hold_still(runner, task, 60)[1].any()
        assert task.feet.force(runner.sim)[..., 2].sum() == pytest.approx(task.weight, rel=0.05)
        np.testing.assert_allclose(task.heights(runner.sim)[1], 0, atol=0.006)
        heights.append(task.heights(runner.sim)[0])
    np.testing.assert_allclose(*heights, atol=0.01)


def test_timing_follows_the_robots_size(dog, tmp_path):
    (tmp_path / "large.xml").write_text(quadruped(size=4))
    small, large = Walk(**dog), Walk(model=str(tmp_path / "large.xml"), kp=40 * 4**4, kd=4**4.5)
    assert large.stride_rate == pytest.approx(small.stride_rate / 2, abs=0.01)
    assert large.lift == pytest.approx(4 * small.lift)


def test_the_mirror_holds_and_a_wrong_one_that_is_given_does_not(dog, human):
    assert not isinstance(check_mirror(Walk(**dog, terrain="rough")), str)
    twins = {f"left_{part}": f"right_{part}" for part in ("roll", "hip", "knee", "ankle")}
    assert "differs in the mirror" in check_mirror(Walk(**human, twins=twins))
    given = Walk(**human, twins=twins | {"left_roll": "-right_roll"}).twins
    np.testing.assert_array_equal(given, Walk(**human).twins)


def test_a_lopsided_robot_has_no_mirror(human):
    Path(human["model"]).write_text(biped(right_shin=0.26))
    assert "left and right differ" in check_mirror(Walk(**human))


def test_the_policy_reads_what_a_controller_supplies_and_says_what_each_input_measures(human):
    with longrein.Trainer(
        {"env": "longrein.robots:Walk", "env_kwargs": human, "num_envs": 2, "network.symmetric": False}
    ) as trainer:
        policy = trainer.policy()
    assert {part.name: part.measures for part in policy.robot.observation} == {
        "base_ang_vel": "angular_velocity",
        "gait_phase": "clock",
        "joint_pos_rel": "joint_position",
        "joint_vel_rel": "joint_velocity",
        "last_action": "last_action",
        "projected_gravity": "gravity",
        "velocity_commands": "command",
    }
    assert (policy.control_period, policy.history, len(policy.robot.held)) == (pytest.approx(0.02), 3, 2)


def test_when_told_to_stand_a_quadrupeds_clock_is_zero_and_a_bipeds_runs_on(dog, human):
    task = Walk(**dog, command=[0.05, 0, 0])
    assert not task.observe(started(task).sim)["gait_phase"].any()
    assert task.joints.measurements[-1].zero_below == 0.1
    task = Walk(**human, command=[0, 0, 0], stride_rate=2.5)
    runner = started(task)
    first = task.observe(runner.sim)["gait_phase"]
    hold_still(runner, task, 10)
    np.testing.assert_allclose(task.observe(runner.sim)["gait_phase"], -first, atol=1e-9)
    assert np.linalg.norm(first) == pytest.approx(1)


def test_the_ground_gets_harder_for_a_robot_that_crosses_it_and_a_resume_keeps_that(dog):
    settings = validate({"env": "longrein.robots:Walk", "num_envs": 3, "env_kwargs": dog | {"terrain": "rough"}})
    prepared = prepare_env(EnvRequest(settings))
    envs, resumed, action = prepared.open(0), prepared.open(0), np.zeros((3, 12))
    envs.reset()
    sim = envs.sim
    sim.persistent["terrain_level"][:], sim.memory["progress"][:] = 0.5, 100
    sim.qpos[0, :3] = 3.3, 0, 3  # At the edge.
    sim.qpos[1, 3:7] = 0, 1, 0, 0  # On its back.
    step = envs.step(action)
    assert (step.done.tolist(), step.terminated.tolist()) == ([True, True, False], [False, True, False])
    assert step.success[:2].tolist() == [1, 0]
    resumed.restore({name: array.copy() for name, array in envs.save().items()}, sim.steps)
    assert resumed.sim.persistent["terrain_level"].tolist() == [0.625, 0.375, 0.5]
    assert (resumed.sim.expand("geom_dataid")[:, 0] % 8).tolist() == [5, 3, 0]
    np.testing.assert_array_equal(resumed.step(action).obs, envs.step(action).obs)


def test_in_training_a_simulation_keeps_its_kind_of_ground(dog):
    task = Walk(**dog, terrain="rough")
    runner = started(task, 7, training=True)
    tiles = runner.sim.expand("geom_dataid")[:, 0].copy()
    runner.start_episodes(np.arange(7), np.random.default_rng(1))
    assert runner.sim.expand("geom_dataid")[:, 0].tolist() == tiles.tolist()
    assert set(tiles // 8) == set(range(5))


@pytest.mark.parametrize("terrain", [{"stairs_up": 0.1}, {"slope_up": 10}])
def test_the_simplified_robot_meets_the_ground_as_the_makers_does(dog, terrain):
    """Throw the robot's front feet at the first stair or slope. They would slide up a height field's stair."""
    places = []
    for simplify in (True, False):
        task = Walk(**dog, terrain=terrain, simplify=simplify, command=[0, 0, 0], payload=0, friction=0.4)
        runner = started(task)
        sim = runner.sim
        sim.qpos[0, 0] = 1.5 * task.terrain.cell - task.feet.position(sim)[0, :, 0].max() - 0.06
        sim.qvel[0, 0] = 1.2
        hold_still(runner, task, 12)
        places.append(task.feet.position(sim)[0, :2, ::2])
    np.testing.assert_allclose(*places, atol=0.015)


def test_feet_that_land_hard_between_two_blocks_do_not_stick_there(dog):
    task = Walk(**dog, terrain={"blocks": 0.01}, command=[0, 0, 0])
    runner = started(task, 8)
    sim = runner.sim
    sim.qpos[:, :2] = 0.5 * task.terrain.cell - task.feet.position(sim)[:, 0, :2] + [0.002, 0.1]
    sim.qpos[:, 2] += np.linspace(0, 0.03, 8)
    sim.qvel[:, 2] = -3
    sim.step(nstep=1)
    sim.finish_step()
    hold_still(runner, task, 25)
    assert task.heights(sim)[1].min() > -0.01


def test_a_stride_that_fits_the_command_has_no_error_wherever_the_trunk_is(human):
    task = Walk(**human, command=[0.5, 0, 0], stride_rate=1.25)
    sim = started(task).sim
    sim.memory["first_phase"][:] = 0  # The left foot is about to swing. A step is 0.5 m/s * 0.4 s long.
    still = np.array([[foot.place for foot in task.anatomy.feet]])
    striding = still + np.array([[-0.1, 0, 0], [0.1, 0, 0]])
    errors = [task.stride_error(sim, feet)[0] for feet in (striding, striding + 0.05, still)]
    assert errors == pytest.approx([0, 0, 0.5])


def test_only_the_critic_has_the_scan_unless_it_is_asked_for(dog):
    for scan, name in ((False, "privileged_scan"), (True, "height_scan")):
        task = Walk(**dog, terrain={"blocks": 0.1}, scan=scan)
        assert [group for group in task.observe(started(task).sim) if "scan" in group] == [name]


def test_get_up_starts_in_any_pose_clear_of_the_ground_and_succeeds_only_standing(dog):
    task = GetUp(**dog)
    runner = started(task, 40)
    sim = runner.sim
    assert (sim.ncon == 0).all()
    assert task.uprightness(sim).min() < -0.8 < 0.8 < task.uprightness(sim).max()
    sim.qpos[:2] = [0, 0, task.height, 1, 0, 0, 0, *task.joints.pose], [0, 0, 0.06, 0, 1, 0, 0, *task.joints.pose]
    reward, _, metrics = hold_still(runner, task, 15)
    assert metrics["is_success"][:2].tolist() == [True, False]
    assert reward[0] > reward[1] + 3


@pytest.mark.parametrize(
    ("robot", "onto", "down"),
    [("dog", "side", [0, 1, 0]), ("dog", "back", [0, 0, 1]), ("human", "back", [-1, 0, 0])],
)
def test_get_up_drops_the_robot_onto_its_side_or_back(robot, onto, down, request):
    gravity = gravity_direction(started(GetUp(**request.getfixturevalue(robot), onto=onto), 3).sim.qpos[:, 3:7])
    gravity[:, 1] = np.abs(gravity[:, 1])
    np.testing.assert_allclose(gravity, [down] * 3, atol=1e-9)


def test_a_foot_without_geoms_stands_on_the_box_that_has_its_own_inertia(tmp_path):
    def leg(side, y, mass):
        return f"""<body pos="0 {y} 0"><joint name="{side}_hip" axis="0 1 0"/>{inertia.format(3)}
          <body pos="0 0 -.3"><joint name="{side}_knee" axis="0 1 0"/>{inertia.format(2)}
          <body name="{side}" pos="0 0 -.3"><joint axis="0 1 0"/>{inertia.format(mass)}</body></body></body>"""

    inertia, file = '<inertial pos="0 0 0" mass="{}" diaginertia=".002 .002 .002"/>', tmp_path / "bare.xml"
    trunk = f"<body><freejoint/>{inertia.format(9)}{leg('left', 0.1, 0.3)}{leg('right', -0.1, 1.2)}</body>"
    file.write_text(f"<mujoco><worldbody>{trunk}</worldbody></mujoco>")
    task = Walk(model=file, kp=50, kd=2, simplify=False)
    sizes = [task.model.geom(name).size for name in task.anatomy.guessed_soles]
    np.testing.assert_allclose(sizes, [[0.1] * 3, [0.05] * 3])


def test_a_urdf_is_read_as_ros_reads_it(human, tmp_path):
    """Load a URDF whose soles are `package://` meshes, and whose camera has a bad inertia and an unreadable mesh."""
    ring = [(0.12 * np.cos(angle), 0.04 * np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 40, endpoint=False)]
    (tmp_path / "meshes").mkdir()
    vertices = "".join(f"v {x} {y} {z}\n" for x, y in ring for z in (-0.01, 0.01))
    (tmp_path / "meshes/sole.obj").write_text(vertices)
    camera = """<link name="camera"><inertial><mass value="0.1"/>
      <inertia ixx="1" iyy="1e-4" izz="1e-4" ixy="0" ixz="0" iyz="0"/></inertial>
      <collision><geometry><mesh filename="package://maker/meshes/camera.dae"/></geometry></collision></link>
      <link name="cover"><collision><geometry><box size=".2 .3 .3"/></geometry></collision></link>"""
    text = biped().replace('<box size=".24 .08 .02"/>', '<mesh filename="package://maker/meshes/sole.obj"/>')
    (tmp_path / "urdf").mkdir()
    (file := tmp_path / "urdf/human.urdf").write_text(
        with_fixed(text, camera, ("pelvis_link", "camera"), ("pelvis_link", "cover"))
    )

    task, plain = Walk(**human | {"model": file}), Walk(**human)
    assert (task.height, task.anatomy.mass) == pytest.approx((plain.height, plain.anatomy.mass + 0.1), abs=1e-4)
    np.testing.assert_allclose(task.anatomy.feet[0].place, plain.anatomy.feet[0].place, atol=0.01)
    assert np.ptp(task.anatomy.feet[0].footprint[:, 0]) > 0.15
    assert "the meshes camera.\nMade spherical, as they were impossible: the inertias of camera." in str(task)
    for whole in (Walk(**human | {"model": file}, simplify=False), GetUp(**human | {"model": file})):
        data = mujoco.MjData(whole.model)
        data.qpos[2] = 2
        mujoco.mj_forward(whole.model, data)
        assert data.ncon == 0  # The cover overlaps both thighs.


@pytest.mark.parametrize(
    ("origin", "axes"),
    [
        ('xyz="0 0.05 0.7"', None),
        ('xyz="1 0 0" rpy="0 0 -1.5707963"', ["-y", "z"]),
        ('rpy="-1.5707963 0 0"', ["x", "y"]),
    ],
)
def test_a_robot_is_the_same_wherever_its_root_links_frame_is(human, origin, axes):
    plain = Walk(**human)
    root = '<link name="root"><inertial><mass value="1e-6"/><inertia ixx="1e-9" iyy="1e-9" izz="1e-9" ixy="0" ixz="0" '
    root += 'iyz="0"/></inertial></link>'
    Path(human["model"]).write_text(with_fixed(biped(), root, ("root", "pelvis_link"), origin=origin))
    task = Walk(**human, axes=axes)
    assert task.height == pytest.approx(plain.height, abs=0.051)
    np.testing.assert_allclose(task.places, plain.places, atol=1e-6)
    np.testing.assert_array_equal(task.twins, plain.twins)
    if axes:
        with pytest.raises(InputError, match="'axes'"):
            Walk(**human)


def test_a_trunk_that_is_turned_keeps_its_inertia(tmp_path):
    inertial = '<inertial pos=".1 .02 0" mass="5" fullinertia=".1 .2 .25 .01 0 0"/>'
    (file := tmp_path / "dog.xml").write_text(
        quadruped().replace("<freejoint/><geom type", f"<freejoint/>{inertial}<geom type")
    )
    trunk = Walk(model=file, kp=40, kd=1, axes=["-x", "z"]).model.body("chassis")
    axes = Rotation.from_quat(trunk.iquat[[1, 2, 3, 0]]).as_matrix()
    np.testing.assert_allclose(trunk.ipos, [-0.1, -0.02, 0], atol=1e-9)
    np.testing.assert_allclose(axes * trunk.inertia @ axes.T, [[0.1, 0.01, 0], [0.01, 0.2, 0], [0, 0, 0.25]], atol=1e-6)


def test_a_linkage_starts_closed_and_a_test_stand_is_removed(dog):
    """Each shin has a rod that is parallel to the thigh, and the trunk is welded to the world."""
    model = quadruped().partition("<keyframe>")[0]
    for leg in "abcd":
        rod = f"""<body><joint name="{leg}_crank" axis="0 1 0"/><geom size=".005"/>
          <body name="{leg}_rod" pos=".05 0 0"><joint axis="0 1 0"/><geom size=".005" pos="0 0 -.1"/></body></body>"""
        joints = f'<joint name="{leg}_hip" axis="0 1 0"/>'
        model = model.replace(joints, joints + rod)
    loops = "".join(f'<connect body1="{leg}_rod" body2="{leg}_toe" anchor="0 0 -.2"/>' for leg in "abcd")
    Path(dog["model"]).write_text(f'{model}<equality>{loops}<weld body1="chassis"/></equality></mujoco>')
    task = Walk(**dog, pose={".*_hip": 0.6, ".*_knee": -1.2})
    qpos = started(task).sim.qpos[0]
    assert task.model.neq == 4
    assert [qpos[task.model.joint(f"{leg}_crank").qposadr[0]] for leg in "abcd"] == pytest.approx([-1.2] * 4, abs=1e-3)


def test_six_legs_need_a_gait(dog):
    Path(dog["model"]).write_text(quadruped(hips=[(x, y) for x in (1.5, 0, -1.5) for y in (1, -1)]))
    with pytest.raises(InputError, match="6 feet. Give 'gait'"):  # noqa: RUF043
        Walk(**dog)
    assert Walk(**dog, gait=[0, 0.5, 0.5, 0, 0, 0.5]).folding.shape == (18, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "Give the robot's 'model'"),
        ({"model": "cat.xml"}, "cat.xml is no file"),
        ({"model": __file__}, "MuJoCo cannot read the 'model'"),
        ({"kp": None}, "Give 'kp' for a_roll"),
        ({"kd": {".*_knee": 1}}, "Give 'kd' for a_roll"),
        ({"kp": {".*": 9, "[ab]_hip": 1, "[bc]_hip": 2}}, "give b_hip different numbers"),
        ({"kp": 0}, "'kp' takes a number above 0"),
        ({"kp": "stiff"}, "'kp' takes a number"),
        ({"kp": {"knee": 1}}, "'knee' matches the whole of none of these: a_roll"),
        ({"kp": {"*knee": 1}}, "no regular expression"),
        ({"pose": {".*_hip": 0.7}}, "a_knee is at 0, outside .* Give a standing 'pose'"),
        ({"pose": {".*_hip": 3, ".*_knee": -0.4}}, "'pose'"),
        ({"feet": "a_toe"}, "Give 'pose' or 'feet'"),
        ({"joints": ".*_roll"}, "Give other 'joints'"),
        ({"trunk": "ball"}, "'trunk'"),
        ({"axes": ["x", "-x"]}, "'axes' must be the trunk's forward and up"),
        ({"terrain": "hilly"}, "'terrain' cannot be 'hilly'"),
        ({"scan": "actor"}, "'scan' is true or false"),
        ({"command": [1]}, "forward, sideways, yaw"),
        ({"payload": -50}, "'payload' must be"),
        ({"motor_ids": {".*": 1}}, "a whole number of its own"),
        ({"twins": {"a_hip": "b_hip"}}, "each driven joint once"),
    ],
)
def test_an_error_says_which_argument_to_give(dog, arguments, message):
    with pytest.raises(InputError, match=message):
        Walk(**dog | arguments)


@pytest.mark.skipif(not UNITREE.exists(), reason="Unitree's models are not beside the repository.")
@pytest.mark.parametrize(("name", "driven", "feet"), [("go2", 12, 4), ("a2", 12, 4), ("g1", 12, 2), ("h1", 10, 2)])
def test_the_examples_fit_unitrees_models(name, driven, feet):
    arguments = yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())["env_kwargs"]
    task = Walk(**arguments | {"model": UNITREE / f"{name}.xml"})
    runner = started(task)
    hold_still(runner, task, 15)
    assert (len(task.joints.names), task.feet.contact(runner.sim).sum(), task.frame_skip) == (driven, feet, 2)
    assert "Left and right are alike" in str(task)


@pytest.mark.parametrize(
    ("terrain", "training", "share"), [("rough", True, 0.42), ("rough", False, 0.125), ("flat", True, 0.125)]
)
def test_only_training_on_rough_ground_draws_a_low_friction_often(dog, terrain, training, share):
    task = Walk(**dog, terrain=terrain)
    frictions = started(task, 200, training).sim.expand("geom_friction")[:, task.terrain.geoms[0], 0]
    assert (frictions < 0.5).mean() == pytest.approx(share, abs=0.1)
