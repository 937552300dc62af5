"""Reads settings as people type them, in YAML files and as KEY=VALUE."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import yaml
from yaml.reader import ReaderError

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_training.configure.keys import FIELDS, MAX_DEPTH, SOURCES, AmbiguousFloat, takes
from longrein_training.settings.fields import COMMA_OR_THOUSANDS, POINT_OR_THOUSANDS

MAX_BYTES = 100_000
MAX_VALUES = 20_000  # Counted with aliases written out.

_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$|[-+]?\.?(inf|Inf|INF)$")
# Word processors and web pages put these in place of YAML's own signs. Unquoted, they would silently become text.
_LOOK_ALIKES = {
    r"[\u2018\u2019\u201a]": "Type ' in its place",
    r"[\u201c\u201d\u201e]": 'Type " in its place',
    r"\u2212|^[\u2010-\u2015]|[\u2010-\u2015](?= ?[\d.])": "Type - in its place",
    r"[\u00a0\u2009\u202f]": "Type a space in its place",
    r"[\u200b\ufeff]": "Delete it",
}


class _Loader(yaml.SafeLoader):
    """Reads YAML within limits of size, and without the surprises of YAML 1.1.

    YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-02 as a date, and allows a key twice.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

    def scan_plain(self) -> Any:
        """Refuse an unquoted value that would be read as something else than its author meant."""
        token = super().scan_plain()
        for pattern, fix in _LOOK_ALIKES.items():
            if found := re.search(pattern, token.value):
                character = f"the {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})"
                problem = f"{token.value[:60]!r} holds {character}. {fix}, or quote the text if it is meant"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        end = token.end_mark.pointer
        grouped = COMMA_OR_THOUSANDS.search(token.end_mark.buffer, max(end - len(" 100,000"), 0), end)
        if self.flow_level and grouped and grouped.end() == end:
            problem = f"commas separate the items of a list; for thousands, write {grouped[0].replace(',', '')}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def construct_document(self, node: Any) -> Any:
        """Count the values first, since a few aliases can stand for billions."""
        waiting = [node]
        for _ in range(MAX_VALUES):
            if not waiting:
                return super().construct_document(node)
            part = waiting.pop()
            if isinstance(part, yaml.MappingNode):
                waiting += [value for _, value in part.value]
            elif isinstance(part, yaml.SequenceNode):
                waiting += part.value
            if len(waiting) > MAX_VALUES:
                break
        raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")


def _number(loader: _Loader, node: Any) -> int | float:
    """Read a number as an int if it is written as a whole one. 1e6 is; 1.0 and 3e-4 are not."""
    if POINT_OR_THOUSANDS.fullmatch(node.value):
        return AmbiguousFloat(node.value)
    value = Decimal(re.sub(r"\.(?=[iI])", "", node.value))
    is_whole = value.is_finite() and abs(value) < 10**18 and value == int(value)
    return int(value) if is_whole and ("." not in node.value or "e" in node.value.lower()) else float(value)


_Loader.add_implicit_resolver("!number", _NUMBER, list("-+.0123456789iI"))
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), ["N"])  # As Python spells it.
_Loader.add_constructor("!number", _number)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse a value or a file that a user has typed. `where` names it in an error."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"Cannot read {where}{_describe(error)}.") from None
    except ReaderError as error:
        is_misdecoded = error.encoding != "unicode" or error.character == 0
        if is_misdecoded:
            raise InputError(f"Cannot read {where}: it is not UTF-8, or UTF-16 with a BOM. Save it as UTF-8.") from None
        problem = f"it holds the control character U+{error.character:04X} at position {error.position}"
        raise InputError(f"Cannot read {where}: {problem}. Delete it.") from None
    except (yaml.YAMLError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise InputError(f"Cannot read {where}: {error}.") from None


def _describe(error: yaml.MarkedYAMLError) -> str:
    """Give the line of an error, if the text has several, and its cause."""
    mark = error.problem_mark
    if not (mark and mark.buffer):
        return f": {error.problem}"
    line = f", line {mark.line + 1}" if len(mark.buffer.splitlines()) > 1 else ""
    is_tab = mark.buffer[mark.pointer] == "\t"
    return f"{line}: {'YAML allows no tab here. Replace each tab with spaces' if is_tab else error.problem}"


def read_experiment(location: Location) -> dict[str, Any]:
    experiment = parse_yaml(location.read_bytes(limit=MAX_BYTES), str(location))
    if not isinstance(experiment, dict):
        raise InputError(f"{location} must hold settings as `key: value` lines, such as `env: Hopper-v5`.")
    return experiment


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read the command line's KEY=VALUE words."""
    found: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise InputError(f"Expected KEY=VALUE, such as steps=1e6, but got {assignment!r}.")
        if len(text) > MAX_BYTES:
            raise InputError(f"The value of {key!r} is longer than the limit of {MAX_BYTES:,} characters.")
        found[key] = _read_value(key, text, repr(assignment))
    return found


def _read_value(key: str, text: str, where: str) -> Any:
    """Read a value as YAML, but take (a, b) as a list, and a,b too where the setting may hold one."""
    if key in ("env", *SOURCES) and text not in ("null", "None"):  # A path is never YAML.
        return text
    if re.fullmatch(r"\(.*\)", text):
        return parse_yaml(f"[{text[1:-1]}]", where)
    is_single = key.startswith(("env_kwargs", "evaluate.env_kwargs")) or (key in FIELDS and not takes(key, list))
    is_list = "," in text and text[0] not in "[{'\"" and not is_single and not COMMA_OR_THOUSANDS.search(text)
    return parse_yaml(f"[{text}]" if is_list else text, where)
