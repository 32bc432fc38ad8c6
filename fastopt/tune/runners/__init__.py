"""Runners execute the trials that a scheduler proposes: in this process, on workers or on an executor."""
