"""Process-level services: thread settings, optional dependencies, timing and progress reporting."""
