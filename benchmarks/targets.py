"""Prints whether a benchmark's figures meet their targets, and makes it exit 1 at its end if one does not."""

import sys

_missed: list[str] = []


def at_least(name: str, value: float, target: float) -> None:
    _judge(f"{name}: {value:,.4g}, of at least {target:,g}", value >= target)


def at_most(name: str, value: float, target: float) -> None:
    _judge(f"{name}: {value:,.4g}, of at most {target:,g}", value <= target)


def exit_on_a_miss() -> None:
    if _missed:
        sys.exit("\n".join(["Missed:", *_missed]))


def _judge(line: str, is_met: bool) -> None:
    print(f"{'met' if is_met else 'MISSED':>8}  {line}", flush=True)
    if not is_met:
        _missed.append(line)
