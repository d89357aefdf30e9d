"""A check of the rates, sizes and exponents that users give to the cost model."""

import numbers


def check_amount(what: str, value: object, most: float, least: float = 0) -> None:
    """Checks that `value` is a real number from `least` to `most`. Errors call it `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{what} must be between {least} and {most:,}, got {value}.")
