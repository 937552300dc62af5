"""The manual is true to the code. `make docs` writes its reference pages anew."""

import copy
import re
import shlex
import textwrap
from pathlib import Path

import click
import pytest

from longrein._cli.convert import _IMPORT_FLAGS
from longrein._cli.group import cli
from longrein_training.configure.defaults import describe_default
from longrein_training.configure.keys import FIELDS, FIXED
from longrein_training.engines.rllib.options import OPTIONS
from trainers import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOP = click.Context(
    cli, info_name="longrein", help_option_names=["-h", "--help"], terminal_width=110, max_content_width=110
)


def introduction_of(name, end):
    """The part of a reference page that is written by hand."""
    return (ROOT / "docs" / name).read_text().partition(end)[0]


def commands_page():
    parts = [introduction_of("commands.md", "\n## ")]
    for name in cli.list_commands(TOP):
        command = copy.copy(cli.get_command(TOP, name))
        own = [option for option in command.params if option.name not in _IMPORT_FLAGS]
        command.epilog = "It also takes the import options." if own != command.params else None
        command.params, command.add_help_option = own, False
        parts.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, TOP, name))}\n```\n")
    return "\n".join(parts)


def settings_page():
    header = "| Key | Default | Resume | Meaning |\n|---|---|---|---|\n"
    rows, plain = [], []
    for key, field in FIELDS.items():
        default, meaning = describe_default(key), field.description.replace("|", r"\|")
        rows.append(f"| `{key}` | {default} | {'no' if key in FIXED else 'yes'} | {meaning} |\n")
        if describe_default(key, "none") != default:
            plain.append(f"`{key}={describe_default(key, 'none')}`")
    ending = textwrap.fill(f"With `preset=none`, these take the place of the defaults above: {', '.join(plain)}.", 120)
    return f"{introduction_of('settings.md', header)}{header}{''.join(rows)}\n{ending}\n"


REFERENCES = {"commands.md": commands_page, "settings.md": settings_page}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_page_is_true_to_the_code(name):
    assert (ROOT / "docs" / name).read_text() == REFERENCES[name](), "Run `make docs`."


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_page_of_settings_shows_what_a_run_gets(algo):
    run, page = settings(f"env=LunarLander-v3 algo={algo}"), (ROOT / "docs/settings.md").read_text()
    assert run.num_envs != FIELDS["num_envs"].default
    assert re.search(rf"^\| `num_envs` \|[^|]* {algo}: {run.num_envs};", page, re.M)
    assert f"| `{algo}.rollout` | {run.algorithm.rollout} |" in page


def test_the_page_on_converting_lists_every_import_option():
    page = (ROOT / "docs/convert.md").read_text()
    assert [name for name in _IMPORT_FLAGS if f"| `--{name.replace('_', '-')}" not in page] == []


def test_the_rllib_page_lists_every_option():
    page = (ROOT / "docs/rllib.md").read_text()
    assert [name for name in OPTIONS["ppo"] | OPTIONS["sac"] if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
    for line in re.findall(r"^(?:ray job submit .* -- )?longrein (.*)", text, re.M):
        name, *words = shlex.split(line, comments=True)
        given = cli.get_command(TOP, name).make_context(name, words).params
        if name == "train" and "=" in given["arguments"][0]:
            settings(" ".join(given["arguments"]))


if __name__ == "__main__":
    for name, make in REFERENCES.items():
        (ROOT / "docs" / name).write_text(make())
