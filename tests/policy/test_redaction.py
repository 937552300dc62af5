"""Which values count as secrets, and that no file of a policy holds one."""

import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import longrein
from commands import FIXTURES
from longrein_base.redaction import REDACTED, redacted, redacted_names, redacted_text, restored
from longrein_policy.exporters.summary import summarize, summary_text

SECRET = "hunter2hunter2"
NAMES = """key api_key API_KEY apiKey apikey X-Api-Key wandb_key api_keys key2 aws_secret_access_key token hf_token
    wandbkey ssh_key_data max_api_token access_tokens
    accessToken token_prod secret client_secret password DB_PASSWORD passwd pwd credentials Authorization""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NAMES)
def test_a_value_under_a_secrets_name_is_redacted_at_any_depth(name):
    arguments = {name: SECRET, "a": [{"b": {name: [SECRET, {"c": SECRET}]}}], f"env_kwargs.{name}.d": 123456, "g": "x"}
    hidden = {name: REDACTED, "a": [{"b": {name: [REDACTED, {"c": REDACTED}]}}], f"env_kwargs.{name}.d": REDACTED}
    assert redacted(arguments) == hidden | {"g": "x"}
    assert restored(redacted(arguments), arguments) == arguments


@pytest.mark.parametrize(
    "form",
    [
        "https://me:{}@host/path",
        "redis://:{}@host:6379/0",
        "tcp://me:a@b/{}@host",
        "https://{}@host/repo.git",
        "wss://host/sim?robot=a&access_token={}#top",
        "https://host/?next=/sim?apiKey={}",
        "Server=host;Password={};Timeout=5",
        "host=h password='{}' port=1",
        "sim --fast --token {} --robot go1",
        "Authorization: Bearer {}",
        '{{"robot": "go1", "password": "{}"}}',
    ],
)
def test_a_secret_within_a_text_is_redacted_there_and_in_messages(form):
    arguments = {"url": form.format(SECRET)}
    assert redacted(arguments)["url"] == form.replace("a@b/", "").format(REDACTED)
    assert list(redacted_names(redacted({"sim": arguments}))) == ["sim.url"]
    assert SECRET not in redacted_text(f"Cannot reach {arguments['url']}.", arguments)


@pytest.mark.parametrize(
    "value",
    [
        f"https://me@corp.com:{SECRET}@host/x",
        f"password='two words {SECRET}'",
        ["--robot", "go1", "--api-key", SECRET],
        [["Authorization", f"Bearer {SECRET}"]],
    ],
)
def test_a_secret_in_a_login_a_command_or_a_header_is_redacted(value):
    arguments = {"sim": value}
    assert SECRET not in str(redacted(arguments)) + redacted_text(str(value), arguments)
    assert restored(redacted(arguments), arguments) == arguments


def test_ordinary_arguments_stay():
    arguments = {"keyframe": "home", "obs_key": "state", "goal_keys": ["a"], "key_bodies": ["foot"], "monkey": "a"}
    arguments |= {"key": 0, "has_key": True, "token": None, "max_tokens": 4096, "tokenizer": "bpe", "bypass": "a"}
    arguments |= {"weights": {"key": 0.5}, "url": "http://host:8000/a@b?robot=go1", "mail": "me@host"}
    arguments |= {"camera_key": "front", "proprio_keys": ["qpos"], "filter_keys": ["a"], "rng_key": 12345}
    arguments |= {"eos_token_id": 50256, "tokens_per_step": 4096, "objects": ["key", "door"], "env": "secret_lab:Walk"}
    assert redacted(arguments) == arguments


def test_a_secret_is_not_restored_into_another_url():
    stored = redacted({"url": f"https://me:{SECRET}@elsewhere"})
    assert restored(stored, {"url": f"https://me:{SECRET}@host"}) == stored


@given(
    st.recursive(
        st.integers() | st.lists(st.sampled_from(["a", "://", ":", "@", "/", "token=", "&"])).map("".join),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "key"]), inner),
        max_leaves=6,
    )
)
def test_any_arguments_come_back_from_their_private_copy(value):
    assert restored(redacted({"a": value}), {"a": value}) == {"a": value}


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".pt2", ".c"])
def test_a_released_file_keeps_its_secret_and_no_export_of_it_does(suffix, tmp_path, capsys):
    pytest.importorskip({".onnx": "onnxruntime", ".pt2": "torch"}.get(suffix, "safetensors"))
    policy = longrein.export(FIXTURES / "policy-v1-secret.safetensors", tmp_path / f"out{suffix}")
    assert policy.env_kwargs == {"api_key": SECRET, "g": 5}
    said = capsys.readouterr().err
    assert "holds a secret" in said and SECRET not in said
    if suffix == ".safetensors":
        longrein.load_policy(tmp_path / "out.safetensors")
        assert capsys.readouterr().err == ""
    contents = [file.read_bytes() for file in tmp_path.iterdir()]
    if suffix == ".pt2":
        with zipfile.ZipFile(tmp_path / "out.pt2") as archive:
            contents = list(map(archive.read, archive.namelist()))
    assert not any(SECRET.encode() in content for content in contents)
    assert summarize(policy)["env_kwargs"] == {"api_key": REDACTED, "g": 5}
    assert SECRET not in summary_text(policy) + json.dumps(summarize(policy))
