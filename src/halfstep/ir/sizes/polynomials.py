"""Polynomials with whole coefficients. A monomial is the sorted numbers of its factors, and () is the constant's."""

import math
from collections.abc import Callable

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]
Bounds = tuple[int, int]


def constant(number: int) -> Polynomial:
    return {(): int(number)} if number else {}


def added(a: Polynomial, b: Polynomial) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for monomial, coefficient in a.items():
        product = added(product, {tuple(sorted(monomial + other)): coefficient * times for other, times in b.items()})
    return product


def leading(polynomial: Polynomial) -> Monomial:
    return max(polynomial, key=lambda monomial: (len(monomial), monomial[::-1]))


def quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """None unless the division leaves no remainder."""
    result: Polynomial = {}
    divisor = leading(b)
    while a:
        factors = list(top := leading(a))
        if a[top] % b[divisor] or any(divisor.count(each) > top.count(each) for each in divisor):
            return None
        for each in divisor:
            factors.remove(each)
        times = result[tuple(factors)] = a[top] // b[divisor]
        a = added(a, multiplied({tuple(factors): -times}, b))
    return result


def evaluated(polynomial: Polynomial, value_of: Callable[[int], int]) -> int:
    return sum(coefficient * math.prod(map(value_of, monomial)) for monomial, coefficient in polynomial.items())


def product_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def bounded(polynomial: Polynomial, bounds_of: Callable[[int], Bounds]) -> Bounds:
    low = high = 0
    for monomial, coefficient in polynomial.items():
        bounds = coefficient, coefficient
        for factor in monomial:
            bounds = product_bounds(bounds, bounds_of(factor))
        low, high = low + bounds[0], high + bounds[1]
    return low, high
