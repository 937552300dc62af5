"""Launches a run's trials: the driver's decisions and each trial's loop. A `Cluster` supplies the processes."""
