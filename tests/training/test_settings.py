import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_training.algorithms import ALGORITHMS
from longrein_training.configure.checks import unread_warnings
from longrein_training.configure.keys import FIELDS, dotted, flat_settings
from longrein_training.configure.resolve import resolve, validate
from longrein_training.configure.sweep import configurations
from longrein_training.configure.text import read_assignments, read_experiment
from trainers import settings

ROOT = Path(__file__).parents[2]
CLEAN = "env: Hopper-v5\nlr: 3e-4\nsteps: 1e6\nppo:\n  epochs: 7\nnetwork:\n  hidden: [48, 24]\n"


def from_file(tmp_path, data):
    (tmp_path / "experiment.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return resolve(dotted(read_experiment(Location.parse(tmp_path / "experiment.yaml"))))


@pytest.mark.parametrize(
    ("text", "value"),
    [("3e-4", 3e-4), ("1e6", 10**6), ("1_000_000", 10**6), ("2.5E5", 250_000), ("010", 10), (".5", 0.5), ("1.0", 1.0)],
)
def test_numbers_are_read_as_people_write_them(text, value):
    found = read_assignments([f"env_kwargs.x={text}"])["env_kwargs.x"]
    assert (found, type(found)) == (value, type(value))


def test_pythons_spellings_are_understood():
    assert settings("env=A env_kwargs.x=(None,False) network.memory=None").env_kwargs == {"x": [None, False]}


@pytest.mark.parametrize("text", ["48,24", "[48,24]", "(48,24)"])
def test_lists_are_read_with_or_without_brackets(text):
    assert settings(f"env=A network.hidden={text}").network.hidden == [48, 24]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "# \u201cCaf\xe9\u201d\t\u2013\u00a01\n" + CLEAN,
        CLEAN.replace("3e-4", "'3e-4'").replace("1e6", "'1e6'"),
        "---\n" + CLEAN.replace("ppo:\n  epochs", "ppo.epochs") + "sac:\n...\n",
        json.dumps({"env": "Hopper-v5", "lr": 3e-4, "steps": 1e6, "ppo": {"epochs": 7}, "network.hidden": [48, 24]}),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    assert from_file(tmp_path, data) == from_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (("# caf\xe9\n" + CLEAN).encode("cp1252"), "Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), "Save it as UTF-8"),
        (CLEAN.encode("utf-32"), "Save it as UTF-8"),
        (CLEAN + "\x1a", "the control character U+001A at position 80. Delete it"),
        (CLEAN.replace("  ", "\t"), "line 5: YAML allows no tab here. Replace each tab with spaces"),
        (CLEAN.replace("lr: ", "lr:\t"), "line 2: YAML allows no tab here"),
        (CLEAN + "env_kwargs.name: \u201cleft\u201d", 'left double quotation mark (U+201C). Type " in its place'),
        (CLEAN + "env_kwargs.g: \u22129.8", "line 8: '\u22129.8' holds the minus sign (U+2212). Type - in its place"),
        (CLEAN + "env_kwargs.g: [1e\u20134]", "holds the en dash (U+2013). Type - in its place"),
        (CLEAN + "env_kwargs:\n  \u00a0g: 1", "line 9: '\\xa0g' holds the no-break space (U+00A0). Type a space"),
        (CLEAN + "env_kwargs.g: 1\u200b", "zero width space (U+200B). Delete it"),
        (
            CLEAN.replace("48, 24", "1,024, 24"),
            "line 7: commas separate the items of a list; for thousands, write 1024",
        ),
    ],
    ids=range(12),
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause_and_the_fix(tmp_path, data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_file(tmp_path, data)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1M", 10**6),
        ("steps", "1.5m", 1_500_000),
        ("steps", "500k", 500_000),
        ("steps", "2B", 2 * 10**9),
        ("steps", "1,000,000", 10**6),
        ("steps", "100,000", 10**5),
        ("env_kwargs.name", "'Ann\u2019s \u22121'", "Ann\u2019s \u22121"),
        ("steps", "'1000.0'", 1000),
        ("steps", "1 000 000", 10**6),
        ("gamma", "1.000", 1.0),
        ("env_kwargs.mass", "100.000", 100.0),
        ("env_kwargs.name", "1M", "1M"),
        ("seeds", "0-4", [0, 1, 2, 3, 4]),
        ("seeds", "1,100-102", [1, 100, 101, 102]),
        ("network.hidden", "64,128", [64, 128]),
        ("env_kwargs.gains", "[0.1,0.005,1,0,100]", [0.1, 0.005, 1, 0, 100]),
        ("checkpoint.every", "1M", 10**6),
        ("checkpoint.every", "1m", "1m"),
    ],
)
def test_a_value_has_its_evident_meaning_in_a_command_and_in_a_file(tmp_path, key, text, value):
    typed = resolve(dotted(read_assignments(["env=A", f"{key}={text}"])))
    for found in (typed, from_file(tmp_path, f"env: A\n{key}: {text}")):
        assert (flat_settings(found)[key], type(flat_settings(found)[key])) == (value, type(value))


@given(st.integers(1, 10**15), st.sampled_from([",", "_", " "]))
def test_any_count_is_read_with_its_thousands_marked(steps, mark):
    assert resolve(dotted(read_assignments(["env=A", f"steps={steps:,}".replace(",", mark)]))).steps == steps


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        (
            "sac.batch=256 sac.tau=0.1 ppo.clip=0.1",
            ["Warning: nothing reads 'sac.batch', 'sac.tau', as 'algo' is ppo."],
        ),
        ("algo=sac ppo.epochs=3", ["Warning: nothing reads 'ppo.epochs', as 'algo' is sac."]),
        (
            "engine=rllib network.layer_norm=false",
            ["Warning: nothing reads 'network.layer_norm', as 'engine' is rllib."],
        ),
        ("sweep.params.algo=ppo,sac sac.batch=64 ppo.epochs=3", []),
        ("engine=rllib ppo.clip=0.1 checkpoint.keep=1 env_kwargs.g=1", []),
    ],
)
def test_a_setting_that_nothing_reads_is_named(text, warnings):
    given = dotted(read_assignments(f"env=A {text}".split()))
    assert unread_warnings(resolve(given), given) == warnings


def test_defaults_then_preset_then_the_user():
    tuned = settings("env=HalfCheetah-v5 ppo.epochs=3")
    assert (tuned.gamma, tuned.ppo.epochs, tuned.ppo.gae_lambda, tuned.ppo.max_grad_norm) == (0.98, 3, 0.92, 0.5)
    assert settings("env=HalfCheetah-v5 preset=none").gamma == 0.99


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ppo.epoch=3", "Unknown setting 'ppo.epoch'. Did you mean 'ppo.epochs'?"),
        ("epochs=3", "Did you mean 'ppo.epochs'?"),
        ("sweep.params.gama=[1]", "Did you mean 'gamma'?"),
        ("ppo=3", "'ppo' must hold"),
        ("steps=1.5", "'steps' cannot be '1.5'"),
        ("steps=true", "'steps' cannot be 'True': expected a number"),
        (
            "steps=100.000",
            "cannot be '100.000': the point is ambiguous; for thousands, write 100_000, or else 100",
        ),
        ('network.hidden="256\\x20256"', "commas separate the items"),
        ("steps=1.500", "write 1_500"),
        ("steps=1.000.000", "for thousands, write 1_000_000."),
        ("seeds=0\u20134", "holds the en dash (U+2013). Type - in its place"),
        ("steps=1,00", "expected a whole number, such as 64, 500k, 1M or 1e6"),
        ("steps=1.2345k", "'steps' cannot be '1.2345k'"),
        ("lr=0,001", "as in 0.001"),
        ("network.hidden=1,024", "for thousands, write 1024"),
        ("seeds=4-0", "the lower end first"),
        ("seeds=0-99999999999", "10,000 seeds"),
        ("seeds=0..4", "a range such as 0-4"),
        ("preset=thrifty", "algo=ppo on engine=jax has auto, none"),
        ("algo=sca", "Did you mean 'sac'?"),
        ("legacy.actor_sees_privileged=true", "Unknown setting"),
        ("gamma=1.5", "'gamma' cannot be '1.5': expected less than or equal to 1"),
        ("lr=inf", "'lr' cannot be 'inf'"),
        ("lr=fast", "'lr' cannot be 'fast': expected a valid number"),
        ("network.activation=tahn", "Did you mean 'tanh'?"),
        ("network.hidden=64,0", "'network.hidden' cannot be"),
        ("seeds=1,1", "only once"),
        ("checkpoint.every=soon", "a duration such as 60s"),
        ("resources.gpus=many", "'resources.gpus' cannot be 'many'"),
        ("algo=sac network.memory=gru", "SAC learns from single transitions"),
        ("lr", "Expected KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused_with_its_key(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settings(f"env=Hopper-v5 {text}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "lr: 1\n", "line 8: 'lr' is given twice"),
        (CLEAN + "ppo.epochs: 1\n", "'ppo.epochs' is given twice"),
        ("env: [", "Cannot read"),
        ("", "must hold settings"),
        ("lr: 1\n", "'env' is needed"),
        ("env: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: " + "[" * 5000, "nested more than 20"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)), "20,000 values"),
        ("env_kwargs: &self {a: *self}", "20,000 values"),
        ("#" * 200_000, "larger than the limit"),
    ],
    ids=range(10),
)
def test_a_broken_or_huge_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_file(tmp_path, text)


def test_python_values_round_trip_or_are_refused_by_key():
    given = {"env": "A", "steps": np.int64(5), "network": {"hidden": (8, 4)}, "env_kwargs": {"file": Path("a/b.xml")}}
    resolved = resolve(dotted(given))
    assert validate(json.loads(json.dumps(flat_settings(resolved)))) == resolved
    assert (resolved.steps, resolved.network.hidden, resolved.env_kwargs) == (5, [8, 4], {"file": "a/b.xml"})
    with pytest.raises(InputError, match=r"'env_kwargs\.reward' holds a function"):
        dotted({"env_kwargs": {"reward": lambda: 0}})


def containers(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "uniform"]), inner, max_size=2)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
values = st.recursive(scalars, containers, max_leaves=5)


@given(st.sampled_from([*FIELDS, "ppo", "sweep.params.lr", "env_kwargs.a.b"]), values)
def test_any_value_gives_settings_that_round_trip_or_our_own_error(key, value):
    try:
        resolved = resolve(dotted({"env": "A", key: value}))
        configurations(resolved)
    except InputError:
        return
    stored = json.dumps(flat_settings(resolved))
    assert json.dumps(flat_settings(validate(json.loads(stored)))) == stored


@given(st.text("0123456789_.eE+-[]{},:&*!'\" inf<\n", max_size=12))
def test_any_typed_value_is_read_or_refused_with_our_own_error(text):
    try:
        assert list(read_assignments([f"lr={text}"])) == ["lr"]
    except InputError as error:
        assert "lr=" in str(error)


def test_every_preset_and_example_is_valid():
    for algo, algorithm in ALGORITHMS.items():
        for engine, presets in algorithm.presets.items():
            for preset, key, entry in ((name, *item) for name, entries in presets.items() for item in entries.items()):
                env, exact = key.removeprefix("exactly "), presets[preset].get(f"exactly {key}", {})
                resolved = resolve({"env": env, "algo": algo, "engine": engine, "preset": preset})
                expected = dotted(entry) | dotted(exact)
                if expected.get("network.first_features") == "state":
                    expected["network.first_features"] = {"Ant-v5": 27, "Humanoid-v5": 45}[env]
                assert expected.items() <= flat_settings(resolved).items()
                assert unread_warnings(resolved, dotted(entry)) == []
    examples = list((ROOT / "examples").glob("*.yaml"))
    assert examples
    for example in examples:
        assert configurations(resolve(dotted(read_experiment(Location.parse(example)))))


def test_a_sweep_is_its_grid_times_its_samples_and_more_samples_only_add():
    sweep = "env=A sweep.params.ppo.epochs=5,10 sweep.params.lr={loguniform:[1e-4,3e-3]} sweep.samples="
    few, many = (configurations(settings(sweep + count)) for count in ("2", "50"))
    assert [params["ppo.epochs"] for params in few] == [5, 10, 5, 10]
    assert many[:4] == few
    rates = np.log([params["lr"] for params in many])
    assert np.log(1e-4) <= rates.min() < rates.max() <= np.log(3e-3)
    assert np.median(rates) == pytest.approx(np.log(1e-4 * 3e-3) / 2, abs=0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep.params.lr=0.1", "must be a list"),
        ("sweep.params.lr={logunifrom:[1,2]}", "Did you mean 'loguniform'"),
        ("sweep.params.lr={loguniform:[0,1]}", "numbers above 0"),
        ("sweep.params.lr={uniform:[2,1]}", "the lower first"),
        ("algo=sac sweep.params.ppo.epochs=1,2", "would change nothing"),
        ("sweep.params.lr=1,2 sweep.search=optuna sweep.samples=3", "only 2 combinations"),
        ("sweep.params.seeds=1,2", "cannot be swept"),
        ("sweep.params.lr=1,2 sweep.samples=3", "repeat the same trials"),
        ("sweep.params.lr={uniform:[1,2]} sweep.samples=20000", "the limit is 10,000"),
    ],
)
def test_a_wrong_search_space_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        configurations(settings(f"env=A {text}"))
