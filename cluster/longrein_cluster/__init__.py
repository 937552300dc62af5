"""Starting Ray, Tune trials, the run folder and batch jobs. Private: users import `longrein`."""
