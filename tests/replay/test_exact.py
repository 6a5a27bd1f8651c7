"""The exact arithmetics against LiteRT's three sets of kernels, running here."""

import platform

import numpy as np
import pytest

from nndump.formats.tflite import read_tflite
from nndump.replay.exact import Exact
from tests.replay.exact_cases import KERNELS, NAMES, PRECISIONS, in_litert, random_inputs, replayed, write_model

ARM = platform.machine().lower() in ("aarch64", "arm64")


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_is_bit_exact_with_litert(name, tmp_path):
    ran = 0
    for precision in PRECISIONS:
        path = write_model(tmp_path / "model.tflite", name, precision, seed=1)
        graph = read_tflite(path)
        inputs = random_inputs(graph)
        for backend in KERNELS:
            arithmetic = Exact(graph, backend, ARM)
            try:
                (real,) = in_litert(path, inputs, backend)
            except RuntimeError:  # LiteRT has no such kernel.
                continue
            ran += 1
            if not arithmetic.inexact:
                (ours,) = replayed(graph, inputs, arithmetic)
                np.testing.assert_array_equal(ours.reshape(real.shape), real, f"{backend}, {precision}")
    assert ran
