import numpy as np
import pytest

from nndump import DataType, NndumpError, Quantization, TensorInfo, nnapi
from nndump.nnapi import Hal, InvalidOperand, Operand, UnsupportedOperand
from nndump.nnapi import OperandType as T

PER_CHANNEL = T.TENSOR_QUANT8_SYMM_PER_CHANNEL


def example(kind):
    if kind is PER_CHANNEL:
        return Operand(kind, (2, 3), scales=(0.5, 0.25), channel_dim=0)
    return Operand(kind, (2, 3) if kind.is_tensor else (), scale=0.5 if "QUANT" in kind.name else 0)


@pytest.mark.parametrize("kind", T)
def test_every_type_has_a_valid_operand(kind):
    example(kind).validate()
    if kind.since > Hal.V1_0:
        with pytest.raises(InvalidOperand, match=r"needs HAL 1\.[23]"):
            example(kind).validate(hal=Hal.V1_1)


@pytest.mark.parametrize(
    ("operand", "rule"),
    [
        (Operand(T.FLOAT32, (1,)), "no dimensions"),
        (Operand(T.SUBGRAPH, (1,)), "no dimensions"),
        (Operand(T.TENSOR_FLOAT32, (-1,)), "negative"),
        (Operand(T.TENSOR_FLOAT32, (1,), scale=1), "scale 0"),
        (Operand(T.TENSOR_INT32, (1,), scale=-1), "0 or more"),
        (Operand(T.TENSOR_INT32, (1,), zero_point=1), "zero point 0"),
        (Operand(T.TENSOR_QUANT8_ASYMM, (1,)), "above 0"),
        (Operand(T.TENSOR_QUANT8_ASYMM, (1,), float("nan")), "above 0"),
        (Operand(T.TENSOR_QUANT8_ASYMM, (1,), 1, 256), "0 to 255"),
        (Operand(T.TENSOR_QUANT8_ASYMM_SIGNED, (1,), 1, 128), "-128 to 127"),
        (Operand(T.TENSOR_QUANT16_ASYMM, (1,), 1, -1), "0 to 65535"),
        (Operand(T.TENSOR_QUANT16_SYMM, (1,), 1, 1), "zero point 0"),
        (Operand(T.TENSOR_QUANT8_SYMM, (1,), 1, scales=(1,), channel_dim=0), "cannot have per-channel"),
        (Operand(PER_CHANNEL, (1,), 1, scales=(1,), channel_dim=0), "scale 0"),
        (Operand(PER_CHANNEL, (1,), scales=(1,), channel_dim=1), "below its rank"),
        (Operand(PER_CHANNEL, (0,), scales=(1,), channel_dim=0), "known size"),
        (Operand(PER_CHANNEL, (2,), scales=(1,), channel_dim=0), "each of its 2 channels"),
        (Operand(PER_CHANNEL, (2,), scales=(1, 0), channel_dim=0), "every scale"),
        (Operand(16), "does not exist"),
        (Operand(0x10001, scale=1), "scale 0"),
    ],
)
def test_a_broken_rule_is_named(operand, rule):
    with pytest.raises(InvalidOperand, match=rule):
        operand.validate()


@pytest.mark.parametrize("dimensions", [(), (1, 0)])
def test_an_unknown_shape_is_dynamic_and_no_constant(dimensions):
    operand = Operand(T.TENSOR_FLOAT32, dimensions)
    info = nnapi.tensor_info(operand)
    assert info.shape == ((1, None) if dimensions else None)
    assert nnapi.is_dynamic(info)
    with pytest.raises(InvalidOperand, match="fully specified"):
        operand.validate(constant=True)


@pytest.mark.parametrize(
    ("hal", "accepted", "quantized"),
    [
        (Hal.V1_0, {3, 4, 5}, {5}),
        (Hal.V1_1, {3, 4, 5}, {5}),
        (Hal.V1_2, {3, 4, 5, 7, 8, 9, 11, 13}, {5, 7, 11, 13}),
        (Hal.V1_3, {1, 3, 4, 5, 7, 8, 9, 11, 13, 14}, {5, 7, 11, 13, 14}),
        (Hal.SUPPORT_LIBRARY, {1, 3, 4, 5, 7, 8, 9, 11, 13, 14}, {5, 7, 11, 13, 14}),
    ],
)
def test_each_build_takes_its_types(hal, accepted, quantized):
    assert {kind for kind in T if nnapi.is_quantized(example(kind), hal=hal)} == quantized
    for kind in T:
        if kind in accepted:
            assert not nnapi.is_dynamic(nnapi.tensor_info(example(kind), hal=hal))
        else:
            with pytest.raises(UnsupportedOperand, match=f"type {kind.name} is not supported"):
                nnapi.tensor_info(example(kind), hal=hal)


def test_quantization_and_scalars_carry_over():
    assert nnapi.tensor_info(Operand(5, [1, 4], 0.5, 128)) == TensorInfo(
        (1, 4), DataType.QASYMM_U8, Quantization((0.5,), 128)
    )
    assert nnapi.tensor_info(example(PER_CHANNEL)) == TensorInfo(
        (2, 3), DataType.QSYMM_S8, Quantization((0.5, 0.25), axis=0)
    )
    assert nnapi.tensor_info(Operand(T.INT32)) == TensorInfo((1,), DataType.SIGNED32, scalar=True)
    with pytest.raises(UnsupportedOperand, match="rank 6"):
        nnapi.tensor_info(Operand(T.TENSOR_FLOAT32, (1,) * 6))


def test_a_bias_takes_the_product_of_the_scales():
    source, weights = example(T.TENSOR_QUANT8_ASYMM), example(T.TENSOR_QUANT8_ASYMM)
    assert nnapi.bias_info(Operand(T.TENSOR_INT32, (2,), 0.251), source, weights).quantization.scales == (0.25,)
    per_channel = nnapi.bias_info(Operand(T.TENSOR_INT32, (2,)), source, example(PER_CHANNEL))
    assert per_channel.quantization == Quantization((0.25, 0.125), axis=0)
    with pytest.raises(InvalidOperand, match="over 1%"):
        nnapi.bias_info(Operand(T.TENSOR_INT32, (2,), 0.26), source, weights)


def test_halves_round_away_from_zero_and_infinities_clamp():
    info = TensorInfo(None, DataType.QASYMM_S8, Quantization.per_tensor(1.0, 10))
    stored = nnapi.quantize([2.5, -2.5, -0.5, np.inf, -np.inf], info)
    assert stored.data.tolist() == [13, 7, 9, 127, -128]
    assert nnapi.dequantize([13, 7], info).tolist() == [3, -3]
    with pytest.raises(NndumpError, match="NaN"):
        nnapi.quantize([np.nan], info)
    with pytest.raises(NndumpError, match="-128 to 127"):
        nnapi.dequantize([200], info)
    with pytest.raises(NndumpError, match="needs a scale"):
        nnapi.quantize([1.0], TensorInfo(None, DataType.QASYMM_U8))


def test_bfloat16_rounds_to_even_and_can_be_viewed():
    info = TensorInfo((2,), DataType.BFLOAT16)
    stored = nnapi.quantize([1 + 2**-8, 1 + 3 * 2**-8], info)
    assert stored.data.view(np.uint16).tolist() == [0x3F80, 0x3F82]
    assert nnapi.tensor_from_pool((0, 0, 4), [stored.data], info).dequantize().tolist() == [1, 1 + 2**-6]


def test_swizzle_sends_each_dimension_and_the_scales_to_their_place():
    info = TensorInfo(None, DataType.QSYMM_S8, Quantization((0.5, 1.0, 2.0), axis=3))
    source = nnapi.quantize(np.arange(60).reshape(1, 4, 5, 3), info)
    moved = nnapi.swizzle(source, nnapi.NHWC_TO_NCHW)
    assert (moved.shape, moved.info.quantization.axis) == ((1, 3, 4, 5), 1)
    assert np.array_equal(moved.dequantize(), np.einsum("nhwc->nchw", source.dequantize()))
    assert np.array_equal(nnapi.swizzle(moved, nnapi.NCHW_TO_NHWC), source)
    assert nnapi.swizzle(source, ()).shape == source.shape


@pytest.mark.parametrize(
    ("shape", "dtype", "mapping", "cause"),
    [((2, 2), "f4", (1, 0), "4-D"), ((1,) * 4, "i4", (0, 1, 2, 3), "Signed32"), ((1,) * 4, "f4", (0, 0, 1, 2), "once")],
)
def test_swizzle_refuses(shape, dtype, mapping, cause):
    with pytest.raises(NndumpError, match=cause):
        nnapi.swizzle(np.zeros(shape, dtype), mapping)


def test_a_view_shares_its_pool():
    pool = bytearray(12)
    tensor = nnapi.tensor_from_pool(nnapi.DataLocation(1, 4, 8), [b"", pool], TensorInfo((2,), DataType.SIGNED32))
    tensor.data[1] = 7
    assert pool[8] == 7
    flags = nnapi.tensor_from_pool((0, 0, 2), [b"\x00\x09"], TensorInfo((2,), DataType.BOOLEAN))
    assert flags.data.view(np.uint8).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ((1, 0, 4), "index"),
        ((-1, 0, 4), "index"),
        ((0, 6, 4), "outside"),
        ((0, -4, 4), "outside"),
        ((0, 0, 3), "only 3"),
    ],
)
def test_a_view_stays_in_bounds(location, cause):
    with pytest.raises(NndumpError, match=cause):
        nnapi.tensor_from_pool(location, [bytes(8)], TensorInfo((1,), DataType.FLOAT32))
