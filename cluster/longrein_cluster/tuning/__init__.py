"""Launching a run's trials under Ray Tune."""
