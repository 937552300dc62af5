"""Real checkpoints from public repositories, most of them saved on CUDA."""

import json
import shutil
import subprocess
import sys

import pytest

import longrein
from commands import SHARED
from commands import longrein as command

SAMPLES = SHARED / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample checkpoints are not beside the repository")
OPTIONS = {
    "brax-orbax-go1": {},
    "brax-orbax-panda": {},
    "brax-pickle-barkour": {},
    "flax-gru": {},
    "flax-pickle-cartpole": {},
    "flux-acrobot": {"network": 4},
    "lagom-hopper": {},
    "onnx-mjlab-g1": {},
    "onnx-playground-go1": {},
    "rsl-rl-drone": {},
    "torchscript-unitree-g1": {},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_sample_gives_its_expected_actions_from_the_exported_file(name, tmp_path, assert_plays):
    longrein.export(SAMPLES / name, tmp_path / "policy.safetensors", **OPTIONS[name])
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    assert_plays(longrein.load_policy(tmp_path / "policy.safetensors"), expected["observations"], expected["actions"])


def test_the_samples_convert_without_the_tools_that_wrote_them():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "flax", "orbax", "brax", "rsl_rl", "ray"]))
import longrein
for name, options in {OPTIONS!r}.items():
    print(longrein.load_policy(sys.argv[1] + "/" + name, **options).origin["tool"])
"""
    result = subprocess.run([sys.executable, "-c", script, SAMPLES], capture_output=True, text=True)
    tools = [*["Brax"] * 3, "Flax", "Flax", "Flux", "lagom", "ONNX", "ONNX", "rsl_rl", "TorchScript"]
    assert result.stdout.split() == tools, result.stderr


def test_assumptions_are_printed_and_stay_in_the_policy_file(tmp_path):
    result = command("export", SAMPLES / "brax-orbax-go1", "-o", tmp_path / "go1.safetensors")
    assert "200540160" in result.stderr
    assert "Assumed: The activation is swish" in result.stderr
    assert "The activation is swish" in command("inspect", tmp_path / "go1.safetensors").stdout


def test_the_g1_keeps_what_its_deploy_yaml_says(load):
    policy, _ = load(SAMPLES / "onnx-mjlab-g1")
    knee, last = policy.robot.actuators[3], policy.robot.observation[-1]
    assert (knee.stiffness, knee.damping, knee.scale, knee.offset, knee.motor_id) == (99.1, 6.3, 0.35, 0.3, 3)
    assert (last.name, last.start, last.size, policy.control_period) == ("last_action", 67, 29, 0.02)


def test_a_retired_environment_gives_way_to_its_successor(load):
    policy, told = load(SAMPLES / "lagom-hopper")
    assert (policy.env, policy.head.high.tolist()) == ("Hopper-v5", [1, 1, 1])
    assert "Hopper-v5 stands in for Hopper-v3" in told
    assert "untrained" in told


@pytest.mark.parametrize("part", ["ocdbt.process_0", "_METADATA", "manifest.ocdbt"])
def test_a_partial_orbax_copy_names_what_is_missing(part, tmp_path, load):
    shutil.copytree(SAMPLES / "brax-orbax-go1/200540160", tmp_path / "1", ignore=shutil.ignore_patterns(part))
    with pytest.raises(longrein.InputError, match=f"{part} is missing"):
        load(tmp_path)
