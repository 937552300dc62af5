"""Writes HTML pages that need no script and no network. Templates escape everything, so users' text stays text."""

import math
from typing import Any

import jinja2

from longrein_base.errors import InputError
from longrein_base.storage import Location

MOST_CHARTS = 256  # Under one heading. A task may report thousands of metrics.
_MARK = b'<meta name="generator" content="Longrein">'  # In base.html.


def number(value: float | None) -> str:
    """Format a number with about four significant digits, without an exponent for the usual sizes."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def write_page(file: Location, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["number"] = number
    file.write_bytes(templates.get_template(template).render(values).encode(errors="replace"))


def check_replaceable(file: Location) -> None:
    """Refuse to write over anything but an earlier page of ours."""
    if file.exists() and _MARK not in file.read_start(1000):
        raise InputError(f"{file} exists, and Longrein did not write it. Move it, or write somewhere else.")
