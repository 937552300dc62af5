"""Writes one self-contained page about a run. It reads the run folder only, and starts no Ray."""

from longrein_experiments.report.page import write_report

__all__ = ["write_report"]
