"""Settings as people type them: YAML files and KEY=VALUE."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import yaml

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_training.configure.keys import FIELDS, MAX_DEPTH, SOURCES, AmbiguousFloat, takes
from longrein_training.settings.fields import COMMA_OR_THOUSANDS, POINT_OR_THOUSANDS

MAX_BYTES = 100_000
MAX_VALUES = 20_000  # Counted with aliases written out.

_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$|[-+]?\.?(inf|Inf|INF)$")
_TYPOGRAPHY = str.maketrans("\u00a0\u2212\u2018\u2019\u201c\u201d", " -''\"\"", "\u200b\ufeff")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 3e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-02 as a date, and allows a key twice."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0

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
    """1e6 is a whole number; 1.0 and 3e-4 are not."""
    if POINT_OR_THOUSANDS.fullmatch(node.value):
        return AmbiguousFloat(node.value)
    value = Decimal(re.sub(r"\.(?=[iI])", "", node.value))
    is_whole = value.is_finite() and abs(value) < 10**18 and value == int(value)
    return int(value) if is_whole and ("." not in node.value or "e" in node.value.lower()) else float(value)


_Loader.add_implicit_resolver("!number", _NUMBER, list("-+.0123456789iI"))
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), ["N"])  # As Python spells it.
_Loader.add_constructor("!number", _number)


def parse_yaml(text: str, where: str) -> Any:
    """The one parser for values that users type. `where` names the text in an error."""
    try:
        return yaml.load(text.translate(_TYPOGRAPHY), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise InputError(f"Cannot read {where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise InputError(f"Cannot read {where}: {error}.") from None


def read_experiment(location: Location) -> dict[str, Any]:
    from bs4 import UnicodeDammit

    # Windows editors save UTF-16 with a byte order mark, or their own code page.
    text = UnicodeDammit(location.read_bytes(limit=MAX_BYTES), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    # YAML forbids tabs as white space, and editors insert them all the same. One tab is one level.
    level = min(map(len, re.findall(r"^ +(?=[^\s#])", text, re.MULTILINE)), default=2)
    gaps = re.compile(r"^\s+|(?<=:)\t+|\t+(?=#|$)")
    lines = (gaps.sub(lambda gap: gap[0].replace("\t", " " * level), line) for line in text.splitlines())
    experiment = parse_yaml("\n".join(lines) + "\n", str(location))
    if not isinstance(experiment, dict):
        raise InputError(f"{location} must hold settings as `key: value` lines, such as `env: Hopper-v5`.")
    return experiment


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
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
    if key in ("env", *SOURCES) and text not in ("null", "None"):  # A path is never YAML.
        return text
    if re.fullmatch(r"\(.*\)", text):
        return parse_yaml(f"[{text[1:-1]}]", where)
    is_single = key.startswith(("env_kwargs", "evaluate.env_kwargs")) or (key in FIELDS and not takes(key, list))
    is_list = "," in text and text[0] not in "[{'\"" and not is_single and not COMMA_OR_THOUSANDS.search(text)
    return parse_yaml(f"[{text}]" if is_list else text, where)
