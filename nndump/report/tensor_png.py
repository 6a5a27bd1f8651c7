"""A picture of a tensor: one tile a channel, all on one colour scale."""

import io
import math

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from nndump.analysis.statistics import Statistics
from nndump.core import Array, FloatArray, Tensor
from nndump.report.colors import ERROR_SCALE, FAINT_INK, INK, LINE, TIME_SCALE, shade
from nndump.report.terminal import printable

_MOST_TILES = 256
_WIDTH = 1100
_MARGIN, _GAP, _LINE = 16, 8, 18
_LARGEST_CELL, _SMALLEST_TILE = 40, 64
_SIGNED_SCALE = (*TIME_SCALE[:0:-1], "#ffffff", *ERROR_SCALE[1:])
# Each mark has a pattern as well as a colour, so that none can be taken for a value.
_MARKS = {"missing": ("#9aa5b1", "#ffffff"), "infinite": ("#000000", "#ffffff"), "NaN": ("#e6009e", "#000000")}
_FILLER = -1  # The mark of the cells after a vector's end.


def channels_png(title: str, tensor: Tensor, statistics: Statistics, *, channels_first: bool = False) -> bytes:
    values, labels = _planes(tensor.real, channels_first, 0)
    kinds = np.select([tensor.missing, np.isinf(tensor.real), np.isnan(tensor.real)], [1, 2, 3]).astype(np.int8)
    marks, _ = _planes(kinds, channels_first, _FILLER)
    tiles, height, width = values.shape
    shown = min(tiles, _MOST_TILES)
    columns, zoom, stride = _arrangement(shown, height, width)
    cell = (max(-(-width // stride) * zoom, _SMALLEST_TILE) + _GAP, -(-height // stride) * zoom + _LINE + _GAP)

    notes = [f"{tensor.info}{', type inferred' if tensor.inferred else ''}"]
    notes += [f"first {shown} of {tiles:,} channels"] * (shown < tiles)
    notes += [f"one pixel in {stride} each way"] * (stride > 1)
    top = _MARGIN + 5 * _LINE
    size = (max(columns * cell[0] - _GAP, 720) + 2 * _MARGIN, top + -(-shown // columns) * cell[1] + _GAP)
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    draw.text((_MARGIN, _MARGIN - 4), printable(title), INK, ImageFont.load_default(16))
    _write(draw, _MARGIN, _MARGIN + _LINE, "; ".join(notes))
    scale = _Scale(statistics)
    _legend(image, scale, statistics, _MARGIN + 2 * _LINE + 6)
    for tile in range(shown):
        left, upper = _MARGIN + tile % columns * cell[0], top + tile // columns * cell[1]
        _write(draw, left, upper, labels[tile])
        pixels = _enlarged(scale.colors(values[tile, ::stride, ::stride]), zoom)
        _paste(image, _marked(pixels, _enlarged(_worst(marks[tile], stride), zoom)), left, upper + _LINE)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


class _Scale:
    """White at zero where there are both signs, and otherwise light to dark."""

    def __init__(self, statistics: Statistics) -> None:
        self.low, self.high = statistics.lowest or 0.0, statistics.highest or 0.0
        signed = self.low < 0 < self.high
        if signed:
            self.high = max(self.high, -self.low)
            self.low = -self.high
        shades = (shade(_SIGNED_SCALE if signed else TIME_SCALE, step / 254) for step in range(255))
        self.table = np.array([ImageColor.getrgb(color) for color in shades], np.uint8)

    def colors(self, values: FloatArray) -> Array:
        position = (np.nan_to_num(values / 2, posinf=0, neginf=0) - self.low / 2) / (self.high / 2 - self.low / 2 or 1)
        colors: Array = self.table[np.rint(np.clip(position, 0, 1) * 254).astype(np.intp)]
        return colors


def _planes(values: Array, channels_first: bool, filler: float) -> tuple[Array, list[str]]:
    """[tile, height, width], and a label for each tile."""
    values = np.atleast_1d(values)
    if values.ndim >= 3:
        planar = values if channels_first else np.moveaxis(values, -1, -3)
        channels, height, width = planar.shape[-3:]
        if height * width > 1:
            tiles = planar.reshape(-1, height, width)
            labels = [divmod(tile, channels) for tile in range(min(len(tiles), _MOST_TILES))]
            return tiles, [f"n {n}, c {c}" if len(tiles) > channels else f"channel {c}" for n, c in labels]
        values = values.reshape(-1, channels)
    if values.size > values.shape[-1]:
        return values[np.newaxis], [f"{len(values):,} rows of {values.shape[-1]:,}"]
    # A vector is cut into strips of a round length, so that an index can be counted off.
    width = min(10 ** max(math.ceil(math.log10(values.size) / 2), 1), values.size)
    strips = np.pad(values.reshape(-1), (0, -values.size % width), constant_values=filler)
    return strips.reshape(1, -1, width), [f"{values.size:,} values, {width:,} to a row"]


def _arrangement(tiles: int, height: int, width: int) -> tuple[int, int, int]:
    """Tiles in a row, pixels an element, and elements a pixel."""
    wanted = min(math.sqrt(2 * tiles * height / width), _WIDTH // (_SMALLEST_TILE + _GAP))
    columns = min(2 ** max(round(math.log2(wanted)), 0) if tiles > 4 else tiles, tiles)
    room = max(_WIDTH // columns - _GAP, _SMALLEST_TILE)
    zoom = min(room // width, _WIDTH // height, _LARGEST_CELL)
    return columns, max(zoom, 1), max(-(-width // (2 * room)), -(-height // (2 * _WIDTH)))


def _worst(marks: Array, stride: int) -> Array:
    """A mark anywhere in a block marks its pixel: thinning must not hide a NaN."""
    rows = np.maximum.reduceat(marks, np.arange(0, marks.shape[0], stride), axis=0)
    worst: Array = np.maximum.reduceat(rows, np.arange(0, marks.shape[1], stride), axis=1)
    return worst


def _enlarged(pixels: Array, zoom: int) -> Array:
    return pixels.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _marked(pixels: Array, marks: Array) -> Array:
    y, x = np.indices(marks.shape)
    patterns = ((x + y) % 6 == 0, (x % 5 == 2) & (y % 5 == 2), (x - y) % 6 == 0)
    for number, ((ground, line), pattern) in enumerate(zip(_MARKS.values(), patterns, strict=True), 1):
        pixels[marks == number] = ImageColor.getrgb(ground)
        pixels[(marks == number) & pattern] = ImageColor.getrgb(line)
    pixels[marks == _FILLER] = 255
    return pixels


def _legend(image: Image.Image, scale: _Scale, statistics: Statistics, top: int) -> None:
    draw, left = ImageDraw.Draw(image), _MARGIN
    if statistics.lowest is not None:
        _paste(image, np.tile(scale.table, (14, 1, 1)), left, top)
        ticks = ((0, scale.low, "la"), (127, scale.low / 2 + scale.high / 2, "ma"), (255, scale.high, "ra"))
        for offset, value, anchor in ticks:
            _write(draw, left + offset, top + 17, f"{value:.4g}", anchor)
        left += 280
    numbers = (statistics.missing, statistics.infinite, statistics.nan)
    for mark, (name, number) in enumerate(zip(_MARKS, numbers, strict=True), 1):
        if number:
            _paste(image, _marked(np.zeros((14, 14, 3), np.uint8), np.full((14, 14), mark)), left, top)
            _write(draw, left + 20, top, f"{number:,} {name}")
            left += 145


def _paste(image: Image.Image, pixels: Array, left: int, top: int) -> None:
    image.paste(Image.fromarray(pixels), (left, top))
    ImageDraw.Draw(image).rectangle((left - 1, top - 1, left + pixels.shape[1], top + pixels.shape[0]), outline=LINE)


def _write(draw: ImageDraw.ImageDraw, left: int, top: int, words: str, anchor: str = "la") -> None:
    draw.text((left, top), words, FAINT_INK, ImageFont.load_default(13), anchor)
