"""Defines the types of settings, and the spellings that each accepts."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

MAX_SEEDS = 10_000
POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")  # 100.000 may be a hundred, or a hundred thousand.
COMMA_OR_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2},0\d\d(?![\d.])")  # In a list, 1,024 would be 1 and 24.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3}){0,5}")
_SUFFIXED = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?([kmbg])", re.IGNORECASE)
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_RANGE = re.compile(r"(\d{1,15}) ?- ?(\d{1,15})")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+", value):
        raise ValueError(f"expected one number, with a decimal point, as in {value.replace(',', '.')}")
    return value


def _whole_number(value: Any) -> Any:
    """Read a whole number, which may be written as 1e6, 1.5M, 500k or 1,000,000."""
    if not isinstance(value, str):
        return _number(value)
    if POINT_OR_THOUSANDS.fullmatch(value):
        other = f", or else {value.removesuffix('.000')}" if re.fullmatch(r"\d+\.000", value) else ""
        raise ValueError(f"the point is ambiguous; for thousands, write {value.replace('.', '_')}{other}")
    if grouped := _THOUSANDS.fullmatch(value):
        return int(value.replace(grouped[1], ""))
    if suffixed := _SUFFIXED.fullmatch(value):
        return Decimal(suffixed[1]) * _SUFFIXES[suffixed[2].lower()]
    with suppress(ValueError):
        return float(value) if "e" in value.lower() or "." in value else int(value)
    raise ValueError("expected a whole number, such as 64, 500k, 1M or 1e6")


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _number_list(value: Any) -> Any:
    if not isinstance(value, str):
        return _listed(value)
    if re.search(r"\d \d", value):
        raise ValueError("commas separate the items of a list, as in 64,64")
    if ambiguous := COMMA_OR_THOUSANDS.search(value):
        raise ValueError(f"commas separate the items of a list; for thousands, write {ambiguous[0].replace(',', '')}")
    return [item.strip() for item in value.split(",")]


def _seed_list(value: Any) -> Any:
    """Read a list of seeds, in which 0-4 stands for five."""
    seeds: list[Any] = []
    for item in _number_list(value) or ():
        if isinstance(item, str) and (ends := _RANGE.fullmatch(item)):
            first, last = int(ends[1]), int(ends[2])
            if not first <= last < first + MAX_SEEDS - len(seeds):
                raise ValueError(f"a range has the lower end first, and there may be {MAX_SEEDS:,} seeds")
            seeds += range(first, last + 1)
        elif isinstance(item, str) and re.search(r"\.\.|:|\bto\b|range|[^ -~]", item):
            raise ValueError("expected seeds such as 0,1,2, or a range such as 0-4")
        else:
            seeds.append(item)
    return seeds


def _triples(value: Any) -> Any:
    if not (
        isinstance(value, list | tuple) and all(isinstance(item, list | tuple) and len(item) == 3 for item in value)
    ):
        raise ValueError("expected [channels, kernel, stride] for each convolution, as in [[16, 8, 4], [32, 3, 2]]")
    return value


def _distinct(values: list[int]) -> list[int]:
    if len(set(values)) < len(values):
        raise ValueError("each may be given only once")
    return values


def _stages(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Read the step at which each stage ends."""
    try:
        ends = TypeAdapter(list[Count]).validate_python([stage.get("until") for stage in stages])
    except ValidationError:
        raise ValueError("each stage needs the step at which it ends, as in [{until: 1M, lr: 1e-3}]") from None
    if ends != sorted(set(ends)):
        raise ValueError("each stage's `until` must be above that of the one before")
    return [stage | {"until": end} for stage, end in zip(stages, ends, strict=True)]


def _word(value: Any) -> Any:
    if value is None or value is False:  # As YAML reads `None` and `off`.
        return "none"
    return value.lower() if isinstance(value, str) else value


def _interval(value: Any) -> int | str:
    """Keep a duration as its text, and read anything else as a number of steps."""
    if isinstance(value, str) and seconds(value):
        return value
    with suppress(ValueError):
        steps = _whole_number(value)
        if isinstance(steps, int | float | Decimal) and 1 <= steps < 1e15 and steps % 1 == 0:
            return int(steps)
    raise ValueError("expected a duration such as 60s, 5m or 1h, or a whole number of steps such as 500k or 1M")


def _duration(value: Any) -> str:
    if not (isinstance(value, str) and seconds(value)):
        raise ValueError("expected a duration such as 60s, 5m or 1h")
    return value


def seconds(duration: str) -> float:
    """Convert a duration such as 5m to seconds. Give 0 for text that is no duration."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)", duration)
    return float(match[1]) * _SECONDS[match[2]] if match else 0


Whole = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, le=2**16), BeforeValidator(_whole_number)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Sizes = Annotated[list[Size], Field(max_length=32), BeforeValidator(_number_list)]
Seeds = Annotated[list[Whole], Field(min_length=1), BeforeValidator(_seed_list), AfterValidator(_distinct)]
Convolutions = Annotated[
    list[tuple[Annotated[Size, Field(le=1024)], Annotated[Size, Field(le=16)], Annotated[Size, Field(le=16)]]],
    Field(max_length=8),
    BeforeValidator(_triples),
]
Groups = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]
Schedule = Annotated[list[dict[str, Any]], Field(max_length=32), AfterValidator(_stages)]
Interval = Annotated[int | str, BeforeValidator(_interval)]
Duration = Annotated[str, BeforeValidator(_duration)]
Word = BeforeValidator(_word)
SOURCE = "source"  # Marks a setting that names a policy. A run and its checkpoints keep a copy of it.
PolicyPath = Annotated[str | None, SOURCE]


def setting(default: Any, help: str, fixed: bool = False) -> Any:
    """Declare a setting. A fixed one shapes the saved state, so a resume cannot change it."""
    return Field(default, description=help, json_schema_extra={"fixed": fixed})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, coerce_numbers_to_str=True)
