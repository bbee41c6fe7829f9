"""The gamma distribution's upper tail, written here so that the detector does not depend on SciPy."""

import math
from itertools import count

PRECISION = 1e-15


def gamma_tail(shape: float, x: float) -> float:
    """The chance that Gamma(shape, 1) >= x: the regularised upper incomplete gamma function Q(shape, x)."""
    if x <= 0:
        return 1.0
    scale = math.exp(shape * math.log(x) - x - math.lgamma(shape))
    return 1 - scale * _lower_series(shape, x) if x < shape + 1 else scale * _upper_fraction(shape, x)


def _lower_series(shape: float, x: float) -> float:
    term = total = 1 / shape
    for n in count(1):
        term *= x / (shape + n)
        total += term
        if term < total * PRECISION:
            break
    return total


def _upper_fraction(shape: float, x: float) -> float:
    """Legendre's continued fraction, by Lentz's method. It keeps its precision far out in the tail."""
    value = c = x + 1 - shape
    d = 0.0
    for n in count(1):
        numerator, denominator = n * (shape - n), x + 1 - shape + 2 * n
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        value *= c * d
        if abs(c * d - 1) < PRECISION:
            break
    return 1 / value
