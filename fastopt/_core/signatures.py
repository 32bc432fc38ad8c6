"""Reads the signatures of functions and classes without evaluating undefined annotations."""

import inspect
from annotationlib import Format
from functools import partial

# An annotation may refer to a name that is imported only for type checkers, so evaluating it would fail.
get_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
