"""The run folder, which is the truth about a run. Nothing here loads Ray or JAX. See docs/resume.md."""
