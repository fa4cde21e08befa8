"""Format numbers for messages and pages."""

import math


def format_amount(value: float) -> str:
    """Format `value` with three significant digits, or more if it is an integer part, and with no exponent.

    >>> format_amount(12345.6), format_amount(-2.5), format_amount(0.00001234), format_amount(0)
    ('12,346', '-2.50', '0.0000123', '0.00')
    """
    magnitude = math.floor(math.log10(abs(value) or 1))
    return f"{value:,.{max(2 - magnitude, 0)}f}"
