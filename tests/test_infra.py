"""infra/ against the schemas that read it."""

import json
import os
import shlex
import signal
import subprocess
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from commands import SHARED, wait_for
from trainers import settings

INFRA = Path(__file__).parents[1] / "infra"


def closed(schema):
    """Kubernetes drops unknown fields without a word, so refuse them here."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False, **schema}
        if schema.get("type") == "object" and "properties" in schema
        else schema
    )


@pytest.mark.skipif(not SHARED.exists(), reason="The KubeRay CRDs are not here.")
@pytest.mark.parametrize("kind", ["rayjob", "raycluster", "rayservice"])
def test_a_manifest_fits_its_crd(kind):
    text = (INFRA / f"kuberay/{kind}.yaml").read_text()
    crd = yaml.load((SHARED / f"specs/kuberay/ray.io_{kind}s.yaml").read_text(), yaml.CSafeLoader)["spec"]
    (schema,) = [entry["schema"]["openAPIV3Schema"] for entry in crd["versions"] if entry["name"] == "v1"]
    jsonschema.Draft4Validator(closed(schema)).validate(yaml.safe_load(text))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.Draft4Validator(closed(schema)).validate(yaml.safe_load(text.replace("envFrom", "envForm")))
    assert yaml.safe_load(text)["kind"] == crd["names"]["kind"]
    assert f'rayVersion: "{version("ray")}"' in text


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((INFRA / "aws-cluster.yaml").read_text()), schema)


def test_the_rayjobs_settings_are_valid():
    words = shlex.split(yaml.safe_load((INFRA / "kuberay/rayjob.yaml").read_text())["spec"]["entrypoint"])
    assert settings(" ".join(word for word in words if "=" in word)).resources.gpus == 0.5


@pytest.mark.parametrize("reaches_limit", [True, False])
def test_the_slurm_script_requeues_only_after_the_run_has_saved(tmp_path, reaches_limit):
    programs = {
        "longrein": "trap 'sleep 0.2; echo saved >> log; exit 143' TERM\n"
        f'echo "$*" > log; sleep {reaches_limit * 5} & wait',
        "scontrol": 'echo "$*" >> log',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with subprocess.Popen([INFRA / "slurm.sh", "a.yaml"], cwd=tmp_path, env=env) as job:
        wait_for((tmp_path / "log").exists)
        if reaches_limit:
            job.send_signal(signal.SIGUSR1)
    assert (tmp_path / "log").read_text() == "train a.yaml\n" + "saved\nrequeue 7\n" * reaches_limit
    assert job.returncode == 0
