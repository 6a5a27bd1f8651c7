"""NNAPI's operands, and what the Arm NN driver does with them."""

from nndump.nnapi.memory import DataLocation, memory_from_pool, tensor_from_pool
from nndump.nnapi.operand_types import Hal, OperandType
from nndump.nnapi.operands import (
    InvalidOperand,
    Operand,
    UnsupportedOperand,
    bias_info,
    is_dynamic,
    is_quantized,
    tensor_info,
)
from nndump.nnapi.operation_types import OperationType
from nndump.nnapi.quantizing import dequantize, quantize
from nndump.nnapi.summaries import ModelSummary, model_summary, operand_summary, parse_model_summary
from nndump.nnapi.swizzling import NCHW_TO_NHWC, NHWC_TO_NCHW, swizzle

__all__ = [
    "NCHW_TO_NHWC",
    "NHWC_TO_NCHW",
    "DataLocation",
    "Hal",
    "InvalidOperand",
    "ModelSummary",
    "Operand",
    "OperandType",
    "OperationType",
    "UnsupportedOperand",
    "bias_info",
    "dequantize",
    "is_dynamic",
    "is_quantized",
    "memory_from_pool",
    "model_summary",
    "operand_summary",
    "parse_model_summary",
    "quantize",
    "swizzle",
    "tensor_from_pool",
    "tensor_info",
]
