"""Sends a run to MLflow or W&B. Each tracker has a process that follows the run folder, so training never waits."""
