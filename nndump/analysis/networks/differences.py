"""Words for how two constant tensors differ, when no known mistake explains it."""

import numpy as np

from nndump.analysis.networks.precision import by_channel, disagreeing
from nndump.core import Array, Tensor
from nndump.core.wording import ranges


def which_channels(wrong: Array, total: int) -> str:
    listed = ranges(wrong.tolist())
    if len(wrong) == total > 1:
        return f"all {total} channels"
    if len(listed) > 24:
        return f"{len(wrong)} of {total} channels"
    return f"channel {listed}" if len(wrong) == 1 else f"channels {listed}"


def describe(expected: Tensor, actual: Tensor, noun: str, channel_axis: int) -> str:
    plural = "weights" if noun == "weight" else f"{noun} values"
    if expected.shape != actual.shape:
        return f"{plural} have shape {actual.info.shape_text}, not {expected.info.shape_text}"
    wrong = disagreeing(expected, actual)
    places = np.flatnonzero(wrong)
    first, second = expected.real[wrong], actual.real[wrong]
    if places.size == 1:
        index = f" at {np.argwhere(wrong)[0].tolist()}" if wrong.size > 1 else ""
        return f"{noun}{index} is {second[0]:.6g}, not {first[0]:.6g}"
    if not actual.real.any():
        return f"{plural} are all zero"
    if not np.isfinite(second).any():
        return f"{places.size:,} of {wrong.size:,} {plural} are NaN or infinite"
    if not actual.data.flat[places[0] :].any() or not actual.real.flat[places[0] :].any():
        return f"{plural} are zero from element {places[0]:,} of {wrong.size:,} on"
    with np.errstate(all="ignore"):
        gain = np.vdot(expected.real, actual.real) / np.vdot(expected.real, expected.real)
        if np.linalg.norm(actual.real - gain * expected.real) < 0.02 * np.linalg.norm(actual.real - expected.real):
            return f"{plural} are scaled by {gain:.4g}"
    channels = np.flatnonzero(by_channel(wrong, channel_axis).any(axis=1))
    where = which_channels(channels, expected.shape[channel_axis])
    inputs = np.flatnonzero(by_channel(wrong, -1).any(axis=1))
    if noun == "weight" and inputs.size / wrong.shape[-1] < channels.size / wrong.shape[channel_axis]:
        where = which_channels(inputs, wrong.shape[-1]).replace("channel", "input channel")
    if not second.any():
        return f"{places.size:,} of {wrong.size:,} {plural} are zero, in {where}"
    return f"{places.size:,} of {wrong.size:,} {plural} differ, by up to {np.abs(first - second).max():.3g}, in {where}"
