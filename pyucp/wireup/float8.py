"""The one-byte numbers of a version 2 address (`ucs/type/float8.h`).

The low four bits are an exponent, in which 0 is zero and 15 is NaN. The high four are the mantissa.
"""

import math
from typing import NamedTuple

_NAN = 0x0F


class Float8(NamedTuple):
    """A scale from 2**low to 2**high, counted in units of which `per_unit` make one second or one byte a second."""

    low: int
    high: int
    per_unit: float = 1.0

    def pack(self, value: float) -> int:
        """Rounds down, and brings what is off the scale to its nearest end."""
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
        mantissa, exponent = divmod(byte, 16)
        if exponent == 0:
            return 0.0
        if exponent == _NAN:
            return math.nan
        return math.ldexp(1 + mantissa / 16, exponent - 1 + self.low) / self.per_unit
