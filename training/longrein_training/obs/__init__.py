"""Observations: named groups, and what each network reads of them. Only this package knows how they are stored.

`spec.py` chooses a `View` for each network, and `View.encode` turns stored `Observations` into that network's input.
"""
