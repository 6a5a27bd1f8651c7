"""The frozen faults. DO NOT READ THIS FILE IF YOU WORK ON THE SEARCH.

Their rate estimates how the search fares on bugs that nobody told it of, and it does so only while nobody has. Their
names appear nowhere else: not in a case's files, nor in the output. Do not change, reorder or teach them. To measure
on fresh faults, replace the whole set.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.backends import real, stored_as
from benchmarks.diagnosis.devices import Values, in_floats, same_padding
from tests.tflite_writer import Operator

Wrong = np.ndarray | None  # The layer's real output, or None where the fault does not apply.
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_WEIGHTED = (*_CONVOLUTIONS, "FULLY_CONNECTED")


@dataclass(frozen=True)
class Site:
    op: Operator
    operands: list[np.ndarray]  # In real units.

    @property
    def x(self) -> np.ndarray:
        return self.operands[0]

    @property
    def is_window(self) -> bool:
        return self.op.name in _CONVOLUTIONS and self.operands[1].shape[1] > 1

    def run(self, *first: np.ndarray, **options: object) -> np.ndarray:
        """The operator, with other first operands or options."""
        changed = replace(self.op, options=self.op.options | options)
        return in_floats(changed, [*first, *self.operands[len(first) :]])

    def run_padded(self, pad: Callable[[list[tuple[int, int]]], np.ndarray]) -> np.ndarray:
        return self.run(pad([(0, 0), *same_padding(self.op, self.operands[1].shape[1:3]), (0, 0)]), padding=1)


def _strips_without_halo(site: Site) -> Wrong:
    if not site.is_window:
        return None
    upper, y = site.x.copy(), site.run()
    seam = y.shape[1] // 2
    upper[:, seam * site.op.options["strideH"] :] = 0
    return np.concatenate([site.run(upper)[:, :seam], site.run(site.x - upper)[:, seam:]], 1)


def _side_padding_reads_the_next_row(site: Site) -> Wrong:
    def pad(widths: list[tuple[int, int]]) -> np.ndarray:
        (left, right), rows = widths[2], np.pad(site.x, [(0, 0), widths[1], (0, 0), (0, 0)])
        return np.concatenate(
            [np.roll(rows, 1, 1)[:, :, rows.shape[2] - left :], rows, np.roll(rows, -1, 1)[:, :, :right]], 2
        )

    return site.run_padded(pad) if site.is_window else None


def _sampler_clamps_to_the_edge(site: Site) -> Wrong:
    return site.run_padded(lambda widths: np.pad(site.x, widths, "edge")) if site.is_window else None


def _bias_added_by_both_halves_of_a_split_sum(site: Site) -> Wrong:
    return site.run() + site.operands[2] if site.op.name in ("CONV_2D", "FULLY_CONNECTED") else None


def _bias_pointer_stays_on_the_first_block(site: Site) -> Wrong:
    if site.op.name not in _WEIGHTED:
        return None
    return site.run(*site.operands[:2], np.resize(site.operands[2][:4], site.operands[2].shape))


def _accumulator_kept_between_tiles(site: Site) -> Wrong:
    if site.op.name != "CONV_2D":
        return None
    y = site.run()
    y[:, :, 4::4] += y[:, :, 3:-1:4] - site.operands[2]
    return y


def _weight_compression_drops_small_weights(site: Site) -> Wrong:
    if site.op.name not in _WEIGHTED:
        return None
    weights = site.operands[1]
    return site.run(site.x, np.where(np.abs(weights) < np.abs(weights).max() / 6, 0, weights))


def _second_weight_transfer_repeats_the_first(site: Site) -> Wrong:
    if site.op.name not in _WEIGHTED:
        return None
    weights = site.operands[1]
    return site.run(site.x, np.resize(weights.ravel()[: weights.size * 3 // 4], weights.shape))


def _row_pitch_one_pixel_too_long(site: Site) -> Wrong:
    if site.op.name not in (*_CONVOLUTIONS, "MAX_POOL_2D", "AVERAGE_POOL_2D"):
        return None
    batch, height, width, channels = site.x.shape
    memory = np.pad(site.x.reshape(batch, -1, channels), [(0, 0), (0, height), (0, 0)])
    return site.run(memory.reshape(batch, height, width + 1, channels)[:, :, :width])


def _depthwise_runs_in_place(site: Site) -> Wrong:
    if site.op.name != "DEPTHWISE_CONV_2D" or site.op.outputs[0].data.shape != site.x.shape:
        return None
    memory = site.x.copy()
    for row in range(memory.shape[1]):
        memory[:, row] = site.run(memory)[:, row]
    return memory


def _multiplied_channels_in_blocks(site: Site) -> Wrong:
    if site.op.options.get("depthMultiplier", 1) == 1:
        return None
    return site.run(np.tile(site.x, site.op.options["depthMultiplier"]), depthMultiplier=1)


def _one_cache_line_not_flushed(site: Site) -> Wrong:
    if site.op.name not in _WEIGHTED or site.x.size < 256:
        return None
    x, length = site.x.copy(), 64 // site.op.inputs[0].data.itemsize
    start = x.size // 2 // length * length
    x.flat[start : start + length] = x.flat[:length]
    return site.run(x)


def _maximum_starts_from_zero(site: Site) -> Wrong:
    return np.maximum(site.run(), 0) if site.op.name == "MAX_POOL_2D" else None


def _mean_counts_the_aligned_width(site: Site) -> Wrong:
    if site.op.name != "MEAN" or site.x.ndim != 4:
        return None
    width = site.x.shape[2]
    return site.run() * width / (-(-width // 16) * 16)


def _softmax_sums_each_work_group(site: Site) -> Wrong:
    if site.op.name != "SOFTMAX":
        return None
    groups = np.split(site.x, range(8, site.x.shape[-1], 8), -1)
    return np.concatenate([site.run(group) for group in groups], -1)


def _sigmoid_as_a_straight_line(site: Site) -> Wrong:
    return np.clip(site.x / 4 + 0.5, 0, 1) if site.op.name == "LOGISTIC" else None


def _second_operand_has_the_first_ones_scale(site: Site) -> Wrong:
    if site.op.name not in ("ADD", "SUB") or not site.op.inputs[0].scales:
        return None
    first, second = (tensor.scales[0] for tensor in site.op.inputs)
    return site.run(site.x, site.operands[1] * first / second)


def _broadcast_reads_the_next_slice(site: Site) -> Wrong:
    if site.op.name != "MUL" or site.operands[1].size != site.x.shape[-1]:
        return None
    return site.run(site.x, np.roll(site.operands[1], -4))


def _concatenation_aligns_each_part(site: Site) -> Wrong:
    if site.op.name != "CONCATENATION":
        return None
    parts = [np.pad(part, [(0, 0), (0, 0), (0, 0), (0, -part.shape[3] % 8)]) for part in site.operands]
    return np.concatenate(parts, 3)[..., : site.op.outputs[0].data.shape[3]]


def _resize_column_step_rounded_down(site: Site) -> Wrong:
    if not site.op.name.startswith("RESIZE"):
        return None
    y = site.run()
    return y[:, :, np.arange(y.shape[2]) * 14 // 16]


def _one_data_line_stuck_low(site: Site) -> Wrong:
    output = site.op.outputs[0]
    if site.op.name not in _WEIGHTED or not output.scales:
        return None
    return real(output, stored_as(output, site.run()) & ~output.data.dtype.type(16))


def _activation_before_the_bias(site: Site) -> Wrong:
    if site.op.name not in _WEIGHTED or not site.op.outputs[0].name.endswith("_linear"):
        return None
    return np.maximum(site.run(), site.operands[2])


_FAULTS = (
    _strips_without_halo,
    _side_padding_reads_the_next_row,
    _sampler_clamps_to_the_edge,
    _bias_added_by_both_halves_of_a_split_sum,
    _bias_pointer_stays_on_the_first_block,
    _accumulator_kept_between_tiles,
    _weight_compression_drops_small_weights,
    _second_weight_transfer_repeats_the_first,
    _row_pitch_one_pixel_too_long,
    _depthwise_runs_in_place,
    _multiplied_channels_in_blocks,
    _one_cache_line_not_flushed,
    _maximum_starts_from_zero,
    _mean_counts_the_aligned_width,
    _softmax_sums_each_work_group,
    _sigmoid_as_a_straight_line,
    _second_operand_has_the_first_ones_scale,
    _broadcast_reads_the_next_slice,
    _concatenation_aligns_each_part,
    _resize_column_step_rounded_down,
    _one_data_line_stuck_low,
    _activation_before_the_bias,
)
COUNT = len(_FAULTS)


def misrun(number: int, op: Operator, values: Values) -> np.ndarray | None:
    """What a device with this fault stores as the operator's output, given a healthy run's values. None if the same."""
    operands = [real(tensor, tensor.data if tensor.constant else values[tensor.name]) for tensor in op.inputs]
    site, output = Site(op, operands), op.outputs[0]
    wrong = _FAULTS[number % COUNT](site)
    if wrong is None:
        return None
    # What the fault does not touch keeps the device's own rounding.
    untouched = np.isclose(wrong, site.run(), 1e-5, 1e-6)
    stored = np.where(untouched, values[output.name], stored_as(output, wrong))
    return None if np.array_equal(stored, values[output.name]) else stored
