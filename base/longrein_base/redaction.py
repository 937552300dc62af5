"""Keep the secrets in settings out of everything that is shared or shown. See docs/policy-file.md for the rule."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from longrein_base.errors import LongreinError

REDACTED = "[redacted]"
_SHORTEST = 4  # A shorter number is a count or an index, and a shorter text would match ordinary words of a message.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|token(?![a-z])|^(keys|tokens)$"
    r"|(api|access|auth|private|licen[cs]e|ssh|wandb)_?(key|token)"
    r"|(^|_)(key|pwd?|pass|auth|bearer|cookies?|sig|signature)_?\d*$"
)
_ORDINARY_NAME = re.compile(
    r"(^|_)(obs|observation|state|goal|action|reward|info|image|pixel|sensor|metric"
    r"|camera|keyframe|motion|proprio|p?rng|random)s?_key$|token_ids?$"
)
_FLAG_OR_HEADER = re.compile(r"(?i)[\w-]{0,50}-[\w-]{1,50}|authorization")
_URL_LOGINS = (
    re.compile(r"://[^\s/:@]{0,200}:(?!\d+/)([^\s\"']{1,2000})@"),  # user:PASSWORD@host
    re.compile(r"://[^\s/:@]{1,200}@[^\s/:@]{1,200}:(?!\d+[/?#])([^\s\"']{1,2000})@"),  # user@domain:PASSWORD@host
    re.compile(r"://([^\s/:@]{1,2000})@"),  # TOKEN@host
)
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?P<flag>--)?(?P<name>[\w-]{1,100})
    (?: = | ["']:\ ? | :\  | (?(flag)\ (?!-)|(?!)) )  # name=value, "name": value, name: value or --name value
    (?=["']?(?:Bearer\ |Basic\ )?(?P<value>(?<=")[^"]{1,4000} | (?<=')[^']{1,4000} | [^\s&;\#"']{1,4000}))""",
    re.VERBOSE,
)


def redacted(value: Any, is_secret: bool = False) -> Any:
    """Copy settings or arguments, nested or with dotted names, with each secret replaced by `REDACTED`."""
    return _redact(value, is_secret, set())


def redacted_text(text: str, settings: Mapping[str, Any]) -> str:
    """Replace the settings' secrets wherever a text repeats them, as an environment's error may."""
    secrets: set[str] = set()
    _redact(settings, False, secrets)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
    return text


@contextmanager
def redacting_errors(settings: Mapping[str, Any]) -> Iterator[None]:
    """Take the settings' secrets out of the message of any expected error from the block."""
    try:
        yield
    except LongreinError as error:
        error.args = tuple(redacted_text(part, settings) if isinstance(part, str) else part for part in error.args)
        raise


def restored(value: Any, private: Any) -> Any:
    """Copy redacted arguments, and put back each secret that `private` holds in the same place."""
    if isinstance(value, Mapping) and isinstance(private, Mapping):
        return {name: restored(part, private.get(name)) for name, part in value.items()}
    is_source = value in (redacted(private), redacted(private, is_secret=True))
    return private if is_source else value


def redacted_names(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted name of each argument that has lost a secret."""
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in redacted_names(value))
        elif REDACTED in str(value):
            yield name


def _redact(value: Any, is_secret: bool, found: set[str]) -> Any:
    """Copy a value without its secrets, and add those to `found`."""
    if isinstance(value, Mapping):
        return {name: _redact(part, is_secret or _is_secret_name(name), found) for name, part in value.items()}
    if isinstance(value, list | tuple):
        pairs = pairwise([None, *value])
        parts = [_redact(part, is_secret or _is_secret_flag(before), found) for before, part in pairs]
        return parts if isinstance(value, list) else tuple(parts)
    if is_secret and _can_be_secret(value):
        found.add(str(value))
        return REDACTED
    if isinstance(value, str):
        for start, end in reversed(_secret_spans(value)):
            found.update([value[start:end], unquote(value[start:end])])
            value = value[:start] + REDACTED + value[end:]
    return value


def _is_secret_name(name: object) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(name)).lower()
    return any(_SECRET_NAME.search(part) and not _ORDINARY_NAME.search(part) for part in snake_case.split("."))


def _is_secret_flag(word: object) -> bool:
    """Tell whether a list's element is a flag or header whose value, which comes next, is a secret."""
    return isinstance(word, str) and bool(_FLAG_OR_HEADER.fullmatch(word)) and _is_secret_name(word)


def _can_be_secret(value: object) -> bool:
    return bool(value) if isinstance(value, str) else type(value) is int and len(str(value)) >= _SHORTEST


def _secret_spans(text: str) -> list[tuple[int, int]]:
    """Find where a text holds a URL's login or a value with a secret's name. The spans are in order and apart."""
    logins = [match.span(1) for pattern in _URL_LOGINS for match in pattern.finditer(text)]
    values = [match.span("value") for match in _NAMED_VALUE.finditer(text) if _is_secret_name(match["name"])]
    spans: list[tuple[int, int]] = []
    for start, end in sorted(logins + values):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans
