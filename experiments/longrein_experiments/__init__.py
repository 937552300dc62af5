"""The run folder, evaluation, reports, trackers and the live view, without Ray. Private: users import `longrein`."""
