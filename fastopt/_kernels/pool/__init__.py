"""The thread pool, and the autotuner that decides whether a job uses it."""
