"""Settings, environments, learners, checkpoints and rendering. Private: users import `longrein`."""
