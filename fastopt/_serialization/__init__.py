"""State dicts, checkpoint files, pickles, shared memory and atomic file writes."""
