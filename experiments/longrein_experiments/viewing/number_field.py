"""A number in the panel, which can be typed or dragged."""

import math
from typing import Any


class NumberField:
    """Joins a text field and a bare slider. viser's own number fields lose the minus of -0.5, and ignore limits."""

    def __init__(self, gui: Any, label: str, low: float, high: float, value: float = 0) -> None:
        self._low, self._high, self._text, self._value = low, high, "", value
        self._field = gui.add_text(label, "")
        self._slider = gui.add_multi_slider("", low, high, 0.05, (float(value),))
        self.show(value)

    def read(self) -> float:
        """Take up what the user has changed, and return the value. Text that is no number yet keeps the last one."""
        text, dragged = self._field.value, self._slider.value[0]
        if text != self._text:
            self._text, typed = text, _parsed(text)
            if self._low <= typed <= self._high:  # The text stays as it is, since more may follow.
                self._value, self._slider.value = typed, (typed,)
            elif not math.isnan(typed):
                self.show(typed)
        elif dragged != self._value:
            self.show(dragged)
        return self._value

    def show(self, value: float) -> None:
        self._value = round(min(max(float(value), self._low), self._high), 2)
        self._text = f"{self._value:zg}"
        self._field.value, self._slider.value = self._text, (self._value,)

    def enable(self, is_enabled: bool) -> None:
        self._field.disabled = self._slider.disabled = not is_enabled


def _parsed(text: str) -> float:
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
