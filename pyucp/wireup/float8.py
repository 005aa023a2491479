"""The one-byte numbers of a version 2 address (`ucs/type/float8.h`).

The low four bits are an exponent, in which 0 is zero and 15 is NaN. The high four are the mantissa.
"""

import math
from typing import NamedTuple

_NAN = 0x0F


class Float8(NamedTuple):
    """One kind of one-byte number, such as a latency, whose values run from 2**low to 2**high units.

    `per_unit` converts a value to those units. It is 1e9 for a time that we have in seconds and send in nanoseconds.
    """

    low: int
    high: int
    per_unit: float = 1.0

    def pack(self, value: float) -> int:
        """Give the byte for a value, rounded down. A value that is off the scale is brought to its nearest end."""
        if value == 0:
            return 0
        # The nudge keeps a value that `unpack` gave from falling one step by the rounding of its change of unit.
        fraction, exponent = math.frexp(value * self.per_unit * (1 + 1e-12))
        if exponent <= self.low:
            return 1
        if exponent > self.high:
            return self.high - self.low
        return int(fraction * 32 - 16) << 4 | exponent - self.low

    def unpack(self, byte: int) -> float:
        """Give the value that a byte stands for."""
        mantissa, exponent = divmod(byte, 16)
        if exponent == 0:
            return 0.0
        if exponent == _NAN:
            return math.nan
        return math.ldexp(1 + mantissa / 16, exponent - 1 + self.low) / self.per_unit
