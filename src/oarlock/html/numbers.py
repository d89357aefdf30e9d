"""Figures as people read them. One that is not known is never shown as zero."""

UNKNOWN = "unknown"


def format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return UNKNOWN
    for unit, size in ("s", 1e6), ("ms", 1e3), ("µs", 1):
        if microseconds >= size * 0.9995:
            return f"{_digits(microseconds / size)} {unit}"
    return f"{_digits(microseconds * 1e3)} ns" if microseconds else "0"


def format_seconds(seconds: float | None) -> str:
    return format_time(None if seconds is None else seconds * 1e6)


def format_bytes(count: float | None) -> str:
    return format_amount(count, "B")


def format_amount(amount: float | None, unit: str = "") -> str:
    """With a decimal prefix, as in "1.25 GB"."""
    if amount is None:
        return UNKNOWN
    power = next((power for power in range(6, 0, -1) if amount >= 0.9995 * 1000**power), 0)
    if not power:
        return f"{amount:.3g} {unit}".strip()
    return f"{_digits(amount / 1000**power)} {' kMGTPE'[power]}{unit}"


def format_share(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _digits(value: float) -> str:
    """Three, unless there are more before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
