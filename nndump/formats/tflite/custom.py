"""The custom operators that published models have: SSD's post-processing, and MediaPipe's transposed convolution."""

import struct
from dataclasses import replace
from typing import Any

from nndump.formats.tflite import windowed
from nndump.formats.tflite.decoding import Operator
from nndump.formats.tflite.steps import NoCounterpart, Step, Translator, constant, operand

DETECTION = "TFLite_Detection_PostProcess"

_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes")
_THRESHOLDS = ("nms_score_threshold", "nms_iou_threshold")
_DETECTIONS_PER_CLASS = 100  # LiteRT's default.


def _detection_params(op: Operator) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    try:
        options = flexbuffers.Loads(op.custom_options)
    except (struct.error, RecursionError, MemoryError, AssertionError) as error:
        raise ValueError("the options are not a FlexBuffer") from error
    return {
        **{name: int(options[name]) for name in _COUNTS},
        **{name: float(options[name]) for name in _THRESHOLDS},
        **{f"scale_{axis}": float(options[f"{axis}_scale"]) for axis in "xywh"},
        "detections_per_class": int(options.get("detections_per_class", _DETECTIONS_PER_CLASS)),
        "use_regular_nms": bool(options.get("use_regular_nms")),
    }


def detection_shapes(op: Operator) -> list[tuple[int, ...]]:
    params = _detection_params(op)
    rows = params["max_detections"] * params["max_classes_per_detection"]
    return [(1, rows, 4), (1, rows), (1, rows), (1,)]


def _detection(op: Operator) -> Step:
    inputs = operand(op, 0), operand(op, 1)
    if operand(op, 2).value is None:  # Converters sometimes leave the anchors to be computed.
        return Step("DetectionPostProcess", (*inputs, operand(op, 2)), _detection_params(op))
    return Step("DetectionPostProcess", inputs, _detection_params(op), {"anchors": constant(op, 2)})


def _transpose_bias_options(op: Operator) -> dict[str, int]:
    """They are the bytes of a C struct, whose padding counts from 1."""
    if len(op.custom_options) < 12:
        raise NoCounterpart
    padding, stride_x, stride_y = struct.unpack_from("<3i", op.custom_options)
    return {"Padding": padding - 1, "StrideW": stride_x, "StrideH": stride_y}


def _transpose_bias(op: Operator) -> Step:
    inputs = (None, operand(op, 1), operand(op, 0), operand(op, 2))
    return windowed.TRANSLATORS["TRANSPOSE_CONV"](replace(op, inputs=inputs, options=_transpose_bias_options(op)))


TRANSLATORS: dict[str, Translator] = {DETECTION: _detection, "CUSTOM:Convolution2DTransposeBias": _transpose_bias}
