"""Statistical tests and verdicts."""
