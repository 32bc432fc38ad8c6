"""Stores trials and their states, in memory or in a directory. docs/tuning-directories.md has the format."""
