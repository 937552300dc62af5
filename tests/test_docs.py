"""The manual is true to the code. `make docs` writes its reference pages anew."""

import json
import re
import shlex
from pathlib import Path

import click
import pytest

from longrein._cli.group import cli
from longrein_training.configure.keys import FIELDS, FIXED
from longrein_training.engines.rllib.options import OPTIONS
from trainers import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOP = click.Context(
    cli, info_name="longrein", help_option_names=["-h", "--help"], terminal_width=110, max_content_width=110
)


def commands_page():
    parts = [
        "# Commands\n\nEach section is the command's `--help`. Exit code 0 means done, 2 bad input, 1 a failure, and "
        "128 plus the signal an\ninterruption. Progress goes to stderr and results to stdout.\n"
    ]
    for name in cli.list_commands(TOP):
        command = cli.get_command(TOP, name)
        parts.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, TOP, name))}\n```\n")
    return "\n".join(parts)


def settings_page():
    def row(key, field):
        default = "needed" if field.is_required() else "`" + json.dumps(field.default).strip('"') + "`"
        meaning = field.description.replace("|", r"\|")
        return f"| `{key}` | {default} | {'no' if key in FIXED else 'yes'} | {meaning} |\n"

    introduction, rule, _ = (ROOT / "docs/settings.md").read_text().partition("|---|---|---|---|\n")
    return introduction + rule + "".join(row(key, field) for key, field in FIELDS.items())


REFERENCES = {"commands.md": commands_page, "settings.md": settings_page}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_reference_page_is_true_to_the_code(name):
    assert (ROOT / "docs" / name).read_text() == REFERENCES[name](), "Run `make docs`."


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
