"""The meaning of a callback's return value, for `fit` and the tuning runs."""


def is_stop_request(result: object) -> bool:
    """Return whether `result` is `True`, or a true boolean scalar of any array library.

    Other truthy values do not count, because a callback such as `file.write` returns a number.
    """
    return result is True or ("bool" in str(getattr(result, "dtype", "")).lower() and bool(result))
