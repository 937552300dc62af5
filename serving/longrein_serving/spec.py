"""Check and hold what a server is asked to serve. This module loads no Ray, so a mistake is refused at once."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from longrein_base.errors import InputError
from longrein_serving.access import TOKEN_VARIABLE, read_token
from longrein_serving.watch import PolicySource
from longrein_serving.wire import check_known, first_problem


@dataclass(frozen=True)
class ServeSpec:
    files: Mapping[str, bytes]  # Policy files by name. They travel with the app, so replicas need no shared disk.
    watched: Mapping[str, PolicySource]  # The sources to watch.
    replicas: int = 1


class Arguments(BaseModel):
    """Holds the `args` of the application in a Serve config."""

    policies: dict[str, str] = Field(min_length=1)  # Each name's SOURCE.
    replicas: int = Field(default=1, ge=1)
    watch: bool = False
    no_auth: bool = False
    facts: dict[str, Any] = {}

    @classmethod
    def parse(cls, args: Mapping[str, Any]) -> Self:
        check_known(map(str, args), cls.model_fields, "argument")
        if isinstance(args.get("policies"), str):  # `serve run longrein:serve_app policies=...` can pass only text.
            args = {**args, "policies": name_sources([args["policies"]])}
        try:
            given = cls.model_validate(args)
        except ValidationError as error:
            raise InputError(f"Argument {first_problem(error)}") from None
        if not (given.no_auth or read_token()):  # The config decides the host, and its default is every interface.
            raise InputError(f"Set {TOKEN_VARIABLE} to a secret that callers must send, or give `no_auth: true`.")
        return given


def name_sources(words: Iterable[str]) -> dict[str, str]:
    """Map names to sources, from words of the form [NAME=]SOURCE.

    A lone unnamed source is called `default`, and several are named after their files.
    """
    words, sources = list(words), {}
    for word in words:
        name, equals, source = word.partition("=")
        if not equals or "/" in name or Path(word).exists():  # A sweep's folders have names such as lr=0.01.
            source = word
            name = "default" if len(words) == 1 else PurePath(source.partition("?")[0]).stem
        if name in sources:
            raise InputError(f"Two policies would be called {name!r}. Name them with NAME=SOURCE.")
        sources[name] = source
    return sources


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InputError(
            f"{name!r} cannot name a policy in a URL. Give NAME=SOURCE, where NAME has up to 64 letters, digits, "
            "'_', '-' and '.', and starts with a letter or digit."
        )
