"""Renders videos of episodes, with or without a display, a GPU or any GL library."""
