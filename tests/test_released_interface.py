"""What programs may rely on: every function, argument, flag, setting and route of a release is still there.

To record a release, run this file in its checkout, with its packages on the path, and keep the output as a fixture.
"""

import importlib.resources
import inspect
import json
import re
from pathlib import Path

import click
import pytest
import yaml

import longrein
from longrein._cli.group import cli

RELEASES = sorted(Path(__file__).parent.glob("fixtures/interface-*.json"))


def arguments_of(function):
    """As `name`, with `*` before it if it needs its keyword, and `=` after it if it may be left out."""
    return [
        "*" * (each.kind == each.KEYWORD_ONLY) + name + "=" * (each.default is not each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if each.kind != each.VAR_KEYWORD
    ]


def python_interface():
    found = {}
    for name in longrein.__all__:
        value = getattr(longrein, name)
        if inspect.isfunction(value):
            found[name] = arguments_of(value)
            continue
        members = {member: None for owner in value.__mro__ for member in vars(owner).get("__annotations__", {})}
        for member, thing in (members | dict(inspect.getmembers(value))).items():
            if member == "__init__" or not member.startswith("_"):
                found[f"{name}.{member}"] = arguments_of(thing) if inspect.isfunction(thing) else []
    return found


def interface(root):
    """The page of settings is generated from the code, and test_docs.py keeps it true."""
    top = click.Context(cli, help_option_names=["-h", "--help"])
    paths = yaml.safe_load((importlib.resources.files("longrein_serving") / "openapi.yaml").read_text())["paths"]
    return {
        "python": python_interface(),
        "flags": [
            f"{command} {flag}"
            for command in cli.list_commands(top)
            for option in cli.get_command(top, command).get_params(top)
            for flag in option.opts + option.secondary_opts
            if flag.startswith("-")
        ],
        "settings": re.findall(r"^\| `([\w.]+)` \| .* \| (?:yes|no) \|", (root / "docs/settings.md").read_text(), re.M),
        "routes": [f"{method} {path}" for path in paths for method in ("get", "post") if method in paths[path]],
    }


def accepts(arguments, released):
    """Whether every call of a function with the released arguments is also a call of this one."""
    names = [argument.strip("*=") for argument in arguments]
    by_position = [argument.strip("=") for argument in released if not argument.startswith("*")]
    needed = {argument.strip("*") for argument in arguments if not argument.endswith("=")}
    return (
        {argument.strip("*=") for argument in released} <= set(names)
        and [argument.strip("=") for argument in arguments[: len(by_position)]] == by_position
        and needed <= {argument.strip("*") for argument in released if not argument.endswith("=")}
    )


@pytest.fixture(scope="module")
def today():
    return interface(Path(__file__).parents[1])


@pytest.mark.parametrize("kind", ["flags", "settings", "routes"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_nothing_that_was_released_is_gone(release, kind, today):
    released = json.loads(release.read_text())[kind]
    assert released
    assert [name for name in released if name not in today[kind]] == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_every_released_call_is_still_taken(release, today):
    released, python = json.loads(release.read_text())["python"], today["python"]
    assert released.keys() - python.keys() == set()
    assert [name for name in released if not accepts(python[name], released[name])] == []


if __name__ == "__main__":
    print(json.dumps(interface(Path.cwd()), indent=1))
