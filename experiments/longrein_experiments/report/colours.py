"""Gives configurations their colours, which stay as the ranking changes."""

from collections.abc import Sequence

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#9aa3b0"


def colours_of(numbers: Sequence[int]) -> dict[int, str]:
    """Colour the first six configurations by their numbers. Of two that would share one, the later takes a spare."""
    chosen = sorted(numbers[: len(COLOURS)])
    owners = {COLOURS[number % len(COLOURS)]: number for number in reversed(chosen)}
    spares = (colour for colour in COLOURS if colour not in owners)
    own = {number: colour for colour, number in owners.items()}
    return {number: own.get(number) or next(spares) for number in chosen}
