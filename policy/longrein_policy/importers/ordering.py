"""Order names by the numbers in them, so that model_1000 comes after model_900."""

import re


def natural_key(name: str) -> list[tuple[str, int]]:
    return [(text, int(number or -1)) for text, number in re.findall(r"([^0-9]*)([0-9]{0,30})", name)]


def step_in(name: str) -> int:
    """Find the last number that stands by itself in a name, unlike those in Hopper-v4 and go1. Return -1 for none."""
    name = name.partition("_rew_")[0]  # rl_games puts the return after the epoch.
    numbers = re.findall(r"(?:(?<![A-Za-z0-9])|(?<=step)|(?<=iter)|(?<=model)|(?<=ckpt))[0-9]{1,30}", name)
    return int(numbers[-1]) if numbers else -1
