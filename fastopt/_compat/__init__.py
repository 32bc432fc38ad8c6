"""Readers of earlier stored formats, and the former names that stored pickles refer to."""
