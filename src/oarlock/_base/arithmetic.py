"""Integer arithmetic that Python lacks."""


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient rounded up, exactly, as a float's would not be for large numbers."""
    return -(-dividend // divisor)
