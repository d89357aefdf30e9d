"""Formats figures for people, on pages and in the terminal.

Each function takes None for a figure that is not known, and shows it as "unknown", never as zero.

Example:
    >>> from oarlock.html.numbers import format_bytes, format_share, format_time
    >>> format_time(1520), format_bytes(2.5e9), format_share(0.125), format_time(None)
    ('1.52 ms', '2.50 GB', '12.5%', 'unknown')
"""

UNKNOWN = "unknown"

#: A figure moves to the next larger unit once it would round to 1 in it.
_ROUNDS_TO_ONE = 0.9995
#: The size of each unit in microseconds, with the largest first.
_TIME_UNITS = {"s": 1e6, "ms": 1e3, "µs": 1}
_DECIMAL_PREFIXES = {"E": 10**18, "P": 10**15, "T": 10**12, "G": 10**9, "M": 10**6, "k": 10**3}


def format_time(microseconds: float | None) -> str:
    """A time in the unit that suits it, from nanoseconds to seconds."""
    if microseconds is None:
        return UNKNOWN
    if microseconds == 0:
        return "0"
    for unit, size in _TIME_UNITS.items():
        if microseconds >= size * _ROUNDS_TO_ONE:
            return f"{_three_digits(microseconds / size)} {unit}"
    return f"{_three_digits(microseconds * 1e3)} ns"


def format_seconds(seconds: float | None) -> str:
    """Like `format_time`, for a time that is given in seconds."""
    return format_time(None if seconds is None else seconds * 1e6)


def format_bytes(count: float | None) -> str:
    """A size with a decimal prefix, such as "1.25 GB"."""
    return format_amount(count, "B")


def format_amount(amount: float | None, unit: str = "") -> str:
    """An amount with a decimal prefix, such as "12.3 M" or "4.00 TFLOP/s"."""
    if amount is None:
        return UNKNOWN
    for prefix, size in _DECIMAL_PREFIXES.items():
        if amount >= size * _ROUNDS_TO_ONE:
            return f"{_three_digits(amount / size)} {prefix}{unit}"
    return f"{amount:.3g} {unit}".strip()


def format_share(share: float | None) -> str:
    """A share of 1 as a percentage. One that is tiny is told apart from zero."""
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _three_digits(value: float) -> str:
    """Three significant digits, or all of those before the point if there are more."""
    if value >= 99.95:
        return f"{value:,.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:,.2f}"
