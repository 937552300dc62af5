"""Actors and critics, their Flax modules, action distributions and the optimiser."""
