"""What is particular to ONNX: our own exports, side files, the check against ONNX Runtime, and the robot."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import yaml

import longrein
from longrein import InputError
from longrein_policy.exporters.summary import summarize
from longrein_policy.file import to_bytes
from longrein_policy.importers.tracing.onnx_operators import OPERATORS
from longrein_policy.robot import Actuator, Part
from policies import every_part, random_policy

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
parser = pytest.importorskip("onnx.parser")
WEIGHT = np.random.default_rng(0).standard_normal((15, 2), np.float32)


def model(body="y = MatMul(x, w)", inputs="float[N,15] x", outputs="float[N,2] y", opset=17, **metadata):
    made = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {{ {body} }}')
    made.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.helper.set_model_props(made, metadata)
    return made


@pytest.fixture
def saved(tmp_path):
    def save(made, **options):
        (tmp_path / "exported").mkdir(exist_ok=True)
        onnx.save(made, tmp_path / "exported/policy.onnx", **options)
        return tmp_path / "exported/policy.onnx"

    return save


@pytest.fixture
def exported(tmp_path):
    def export(policy):
        (tmp_path / "source").write_bytes(to_bytes(policy))
        longrein.export(tmp_path / "source", tmp_path / "own.onnx")
        return tmp_path / "own.onnx"

    return export


def test_our_own_export_comes_back_whole(exported, load):
    policy = replace(every_part(), env="robots:Walk", env_kwargs={"friction": 1}, origin={"steps": 7})
    back, _ = load(exported(policy))
    changed = {key for key, value in summarize(policy).items() if summarize(back)[key] != value}
    assert changed <= {"version"}  # The probes are now ONNX Runtime's.
    for ours, theirs in zip(policy.layers, back.layers, strict=True):
        np.testing.assert_equal(asdict(theirs), asdict(ours))
    with pytest.raises(InputError, match="Leave out --activation"):
        load(exported(policy), activation="relu")


def test_our_own_export_is_followed_without_its_metadata_and_refused_with_the_wrong_one(exported, saved, load):
    policy = random_policy(hidden=(8,))
    made = onnx.load(exported(policy))
    next(node for node in made.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    with pytest.raises(InputError, match="disagrees with ONNX Runtime"):
        load(saved(made))
    made = onnx.load(exported(policy))
    del made.metadata_props[:]
    rows = policy.probes.observations["observation"]
    np.testing.assert_allclose(load(saved(made))[0].act(rows), policy.probes.actions, atol=1e-5)


def test_the_probes_are_those_of_onnx_runtime_and_expose_a_misreading(saved, load, monkeypatch):
    file = saved(model("h = MatMul(x, w)  y = Softsign(h)"))
    probes, session = load(file)[0].probes, onnxruntime.InferenceSession(file)
    expected = [session.run(None, {"x": row[None]})[0][0] for row in probes.observations["observation"]]
    np.testing.assert_array_equal(probes.actions, expected)
    monkeypatch.setitem(OPERATORS, "Softsign", OPERATORS["Tanh"])
    with pytest.raises(InputError, match="disagrees with ONNX Runtime"):
        load(file)


def test_several_inputs_keep_their_names_and_shapes(saved, load, observations):
    body = "f = Flatten(past)  x = Concat<axis=1>(f, command)  y = MatMul(x, w)"
    policy, _ = load(saved(model(body, "float[1,3] command, float[1] unused, float[1,2,6] past")))
    (row, *_), names = observations(15), [spec.name for spec in policy.inputs]
    assert names == ["command", "past"]
    np.testing.assert_allclose(policy.act({"past": row[:12].reshape(2, 6), "command": row[12:]}), row @ WEIGHT, 1e-5)


def test_a_fixed_batch_size_is_no_part_of_the_policy(saved, load, observations):
    policy, _ = load(saved(model(inputs="float[4096,15] x")))
    np.testing.assert_allclose(policy.act(observations(15)), observations(15) @ WEIGHT, 1e-5)


def test_a_first_axis_that_no_output_has_is_no_batch(saved, load, observations):
    file = saved(model("m = ReduceMean<axes=[0]>(x)  y = MatMul(m, w)", "float[12,15] x", "float[1,2] y"))
    np.testing.assert_allclose(load(file)[0].act(observations(15)), observations(15).mean(0) @ WEIGHT, 1e-5)


def test_an_input_that_only_another_output_needs_may_be_of_any_kind(saved, load):
    made = model("y = MatMul(x, w)  z = Tan(other)", "float[N,15] x, float[N,M] other", "float[N,2] y, float[N,M] z")
    assert [spec.shape for spec in load(saved(made))[0].inputs] == [(15,)]


def test_casts_of_a_new_opset_are_read_and_an_unknown_attribute_is_no_damage(saved, load, observations):
    body = 'c = Cast<to=1, round_mode="up">(x)  n = Constant<value_int=2>()  f = CastLike(n, c)  d = Mul(c, f)'
    policy, _ = load(saved(model(f"{body}  y = MatMul(d, w)", opset=24)))
    np.testing.assert_allclose(policy.act(observations(15)), 2 * observations(15) @ WEIGHT, 1e-5)
    with pytest.raises(InputError, match="depends on the operator Elu with beta"):
        load(saved(model("e = Elu<beta=2.0>(x)  y = MatMul(e, w)")))


@pytest.mark.parametrize(("linear_before_reset", "kind"), [(0, "loop"), (1, "gru")])
def test_both_forms_of_a_gru_give_the_actions_of_onnx_runtime(linear_before_reset, kind, saved, load):
    cell = f'all, next = GRU<hidden_size=15, linear_before_reset={linear_before_reset}>(x, a, r, b, "", h)'
    made = model(
        f"{cell}  y = MatMul(next, w)", "float[1,1,15] x, float[1,1,15] h", "float[1,1,2] y, float[1,1,15] next"
    )
    rng = np.random.default_rng(0)
    for name, shape in {"a": (1, 45, 15), "r": (1, 45, 15), "b": (1, 90)}.items():
        made.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 3, name))
    (policy, _), session = load(saved(made)), onnxruntime.InferenceSession(saved(made))
    state, hidden = None, np.zeros((1, 1, 15), np.float32)
    for row in rng.standard_normal((5, 15), np.float32):
        action, state = policy.step(row, state)
        expected, hidden = session.run(None, {"x": row[None, None], "h": hidden})
        np.testing.assert_allclose(action, expected.ravel(), atol=1e-5)
    assert policy.layers[0].kind == kind


def test_a_side_file_is_read_only_inside_the_folder(saved, tmp_path, load):
    file = saved(model(), save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(load(file)[0].layers[0].weight, WEIGHT)
    side, outside = file.parent / "weights", tmp_path / "weights"
    side.rename(outside)
    with pytest.raises(InputError, match="weights, which is missing"):
        load(file)
    side.write_bytes(outside.read_bytes()[:-4])
    with pytest.raises(InputError, match="weights, which is cut short"):
        load(file)
    (file.parent / "link").symlink_to(outside)
    made = onnx.load(file, load_external_data=False)
    for location in ("../weights", str(outside), "link"):
        made.graph.initializer[0].external_data[0].value = location
        file.write_bytes(made.SerializeToString())
        with pytest.raises(InputError, match="outside its own folder"):
            load(file)


def chain(operator, count, start="v0 = Identity(x)"):
    lines = [f"v{n + 1} = {operator.format(f'v{n}')}" for n in range(count)]
    return model(" ".join([start, *lines, f"y = MatMul(v{count}, w)"])).SerializeToString()


HUGE = "s = Constant<value_ints=[1000000, 1000000]>()"
BAD_FILES = {
    "ONNX that is cut short": lambda: model().SerializeToString()[:-30],
    "does not state the size": lambda: model(inputs="float[N,M] x").SerializeToString(),
    "a tensor of more than": lambda: chain("Concat<axis=1>({0}, {0})", 60),
    "limit of 1,048,576 values": lambda: chain("Identity({})", 1, f"{HUGE} c = ConstantOfShape(s) v0 = Add(x, c)"),
    "limit of 1,000 steps": lambda: chain("Tanh({})", 2000),
    "limit of 500,000 fields": lambda: b"\x08\x08\x3a\x80\x80\x80\x01" + b"\x0a\x00" * 2**20,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_graph_is_refused_under_a_cap(cause, tmp_path, assert_refused_cheaply):
    (tmp_path / "f").write_bytes(BAD_FILES[cause]())
    assert_refused_cheaply(tmp_path / "f", cause, None if "fields" in cause else 2**28)  # Tracing that one is slow.


def test_a_damaged_export_of_ours_gives_a_policy_or_our_error(exported, assert_survives_mutation):
    assert_survives_mutation(exported(random_policy(hidden=(2,), memory="gru", history=2)), rounds=100)


MJLAB = {
    "joint_names": "hip,knee",
    "joint_stiffness": "40.179,99.098",
    "joint_damping": "2.558,6.309",
    "default_joint_pos": "-0.100,0.300",
    "action_scale": "0.5",
    "observation_names": "base_ang_vel,projected_gravity,joint_pos,joint_vel,actions,command",
}
DEPLOY = {
    "joint_ids_map": [2, 0],
    "step_dt": "2e-2",
    "stiffness": [10.0, 0.0, 30.0],
    "damping": [1.0, 0.0, 3.0],
    "default_joint_pos": [-0.1, 0.3],
    "actions": {"JointPositionAction": {"clip": [[-1, 1], [0, 2]], "scale": [0.25, 0.5], "offset": [-0.2, 0.4]}},
    "observations": {
        "gyro": {"scale": [0.2] * 3, "history_length": 3},
        "angles": {"scale": [1.0] * 6, "clip": [-9, 9]},
    },
}


def test_the_robot_in_mjlabs_metadata_is_kept(saved, tmp_path):
    longrein.export(saved(model(**MJLAB)), tmp_path / "policy.safetensors")
    robot = longrein.load_policy(tmp_path / "policy.safetensors").robot
    assert robot.actuators[1] == Actuator("knee", "position", 0.5, 0.3, None, None, 99.098, 6.309, default_position=0.3)
    assert robot.observation[2::3] == (Part("joint_pos", 6, 2), Part("command", 12, 3))


def test_deploy_yaml_lists_its_gains_by_motor(saved, tmp_path, load):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/deploy.yaml").write_text(yaml.safe_dump(DEPLOY, sort_keys=False))
    policy, told = load(saved(model(**MJLAB)))
    hip = Actuator("hip", "position", 0.25, -0.2, -1, 1, 30, 3, default_position=-0.1, motor_id=2)
    assert (policy.robot.actuators[0], policy.control_period) == (hip, 0.02)
    assert policy.robot.observation == (Part("gyro (the last 3, oldest first)", 0, 9, [0.2] * 9), Part("angles", 9, 6))
    assert "clips angles to [-9, 9]" in told


def test_mjlabs_scales_histories_and_clips_are_read(saved, load):
    terms = {
        "observation_names": "base_ang_vel,joint_vel,scan",
        "observation_terms_scale": "0.250,0.050,1.0;2.0;3.0;4.0",
    }
    terms |= {
        "observation_terms_history_length": "3.000,0.000,0.000",
        "observation_terms_clip": "-inf;inf,-9;9,-inf;inf",
    }
    policy, told = load(saved(model(**MJLAB | terms)))
    gyro = Part("base_ang_vel (the last 3, oldest first)", 0, 9, [0.25] * 9)
    assert policy.robot.observation == (gyro, Part("joint_vel", 9, 2, [0.05] * 2), Part("scan", 11, 4, [1, 2, 3, 4]))
    assert "clips joint_vel to [-9.0, 9.0]" in told


def test_mjlabs_numbers_that_are_no_gains_are_not_shown_as_gains(saved, load):
    policy, _ = load(saved(model(**MJLAB | {"joint_stiffness": "1.000,99.098", "joint_damping": "-0.000,6.309"})))
    assert [(one.stiffness, one.damping) for one in policy.robot.actuators] == [(None, None), (99.098, 6.309)]
    policy, told = load(saved(model(**MJLAB | {"joint_stiffness": "40.179,0.500", "joint_damping": "2.558,0.500"})))
    assert not policy.robot.actuators
    assert "knee seems to take a velocity" in told


def test_where_deploy_yaml_contradicts_the_metadata_both_values_are_named(saved, tmp_path, load):
    action = {"scale": [0.5, 0.5], "offset": [-0.1, 0.3]}
    deploy = DEPLOY | {"stiffness": [99.1, 0, 41], "damping": [6.3, 0, 2.6], "actions": {"JointPositionAction": action}}
    (tmp_path / "deploy.yaml").write_text(json.dumps(deploy))
    _, told = load(saved(model(**MJLAB, observation_terms_scale="0.2,0.2,0.2,1,1,1")))
    differences = [line.partition("from the ONNX ")[2] for line in told.splitlines() if "differs" in line]
    assert differences == [
        "metadata in stiffness: hip 41 against 40.179.",  # The other numbers are only rounded.
        "metadata in scale: gyro (the last 3, oldest first) 0.2 against 1.",
    ]


def test_joint_ids_that_are_a_python_slice_are_read(saved, tmp_path, load):
    text = yaml.safe_dump(DEPLOY).replace(
        "    offset:", "    joint_ids: !!python/object/apply:builtins.slice [null, null, null]\n    offset:"
    )
    (tmp_path / "deploy.yaml").write_text(text)
    assert "builtins.slice" in text
    assert [one.motor_id for one in load(saved(model()))[0].robot.actuators] == [2, 0]


def test_holosomas_gains_are_read_and_its_scale_stays_unknown(saved, tmp_path):
    file = saved(model(dof_names='["hip", "knee"]', kp="[40.5, 99.0]", kd="[2.5, 6.25]"))
    longrein.export(file, tmp_path / "policy.safetensors")
    policy = longrein.load_policy(tmp_path / "policy.safetensors")
    assert policy.robot.actuators[1] == Actuator("knee", "position", None, None, stiffness=99, damping=6.25)
    assert summarize(policy)["format_version"] == 3


def test_a_robot_that_does_not_fit_is_left_out_with_a_warning(saved, tmp_path, load):
    (tmp_path / "deploy.yaml").write_text(json.dumps(DEPLOY | {"joint_ids_map": [0, 1, 2], "observations": {}}))
    policy, told = load(saved(model(**MJLAB | {"joint_damping": "1,2,3", "observation_names": "scan,phase"})))
    assert policy.robot is None
    for words in ("it has 3 joints", "joint_damping has 3 values", "they have 0 values", "in order, scan, phase"):
        assert words in told
    (tmp_path / "deploy.yaml").write_text(json.dumps(DEPLOY | {"actions": {"JointPositionAction": {}}}))
    policy, told = load(saved(model()))
    assert not policy.robot.actuators
    assert "'scale' is missing" in told
