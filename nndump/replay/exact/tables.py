"""LiteRT's functions of 16-bit values, which interpolate in a table."""

from collections.abc import Callable

import numpy as np

from nndump.core import Array
from nndump.replay.exact import fixed_point
from nndump.replay.exact.fixed_point import integers, round_away, shift_up
from nndump.replay.exact.rules import F32, Rule, Site, in_float32


def interpolated(function: Callable[[Array], Array], low: float, high: float, gain: float) -> Callable[[Array], Array]:
    """LiteRT's table for 16 bits: 512 straight pieces, each moved by half of its error at its middle."""
    step = F32(high - low) / 512
    starts = F32(low) + np.arange(512, dtype=F32) * step

    def scaled(x: Array) -> Array:
        return in_float32(function, x) * F32(gain)

    values = round_away(scaled(starts))
    middles = round_away((scaled(starts + step) + values.astype(F32)) / 2)
    values -= round_away((middles - round_away(scaled(starts + step / 2))) / 2)
    table = fixed_point.saturate(integers(np.append(values, round_away(scaled(np.array([high], F32))))), 16)

    def look_up(x: Array) -> Array:
        index = np.clip(256 + (x >> 7), 0, 511)
        return np.asarray(table[index] + shift_up((table[index + 1] - table[index]) * (x & 127), 7))

    return look_up


def _sigmoid_knots() -> Array:
    """The sigmoid at every 24th from 0, in 16 bits of fraction, each moved as `interpolated` moves them."""
    knots, middles, following = (65536 / (1 + np.exp(-(np.arange(256) + part) / 24)) for part in (0, 0.5, 1))
    return integers(np.rint(knots - ((knots + following) / 2 - middles) / 2))


def wide_sigmoid(site: Site) -> Rule:
    """The sigmoid, or tanh from the same table. Inputs are first scaled to 3 * 4096 steps a unit."""
    knots = _sigmoid_knots()
    knots[-1] = 0xFFFF
    factor, shift = float(site.input.scale) * 3 * 4096, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    bits = 9 if site.kind == "Sigmoid" else 8

    def compute(steps: Array) -> Array:
        scaled = shift_up(steps * int(factor), shift)
        index, share = np.divmod(np.abs(scaled), 1 << bits)
        below, above = knots.take(index, mode="clip"), knots.take(index + 1, mode="clip")
        upper = (below << bits) + share * (above - below)
        if site.kind == "Sigmoid":
            upper = np.where(index < 255, upper, 0x7FFF << 10)
            return np.where(scaled >= 0, shift_up(upper, 10), (1 << 15) - shift_up(upper, 10))
        upper -= 1 << 23
        return np.where(scaled >= 0, shift_up(upper, 8), -shift_up(upper, 8))

    return site.table(compute)
