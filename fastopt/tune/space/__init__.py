"""Search spaces: distributions, their nesting, and their descriptions as plain data."""
