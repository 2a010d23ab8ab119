"""The probe's generated data, and the modules that it does not import."""

from random import Random

import numpy as np
import pytest
import scipy.stats
from helpers import run_python

from convlab.devices import bits
from convlab.devices.base import get_numpy_dtype
from convlab.devices.numpy import generate_encoded, get_memory, upload_memory
from convlab.devices.random import draw_integers, generate_values
from convlab.geometry import Spec


def test_values_are_normal_and_uncorrelated():
    values = generate_values(30_001, "float64", seed=0)
    assert scipy.stats.kstest(values, "norm").pvalue > 0.001
    autocorrelation = np.fft.irfft(abs(np.fft.rfft(values)) ** 2, len(values)) / len(values)
    assert abs(autocorrelation[1:]).max() < 0.05
    assert abs(np.corrcoef(values, generate_values(len(values), "float64", seed=1))[0, 1]) < 0.05
    assert (values != values.astype(np.float32)).all()  # so that a downcast of float64 operands shows


def test_integers_cover_their_range():
    assert set(generate_values(10_000, "int8", seed=0).tolist()) == set(range(-128, 128))
    assert [set(column) for column in draw_integers(Random(0), (1, 3), (99, 2)).T] == [{0}, {0, 1, 2}]


def test_bfloat16_encoding_agrees_with_ml_dtypes():
    patterns = np.arange(2**16, dtype=np.uint16)
    expected = patterns.view(get_numpy_dtype("bfloat16")).astype(np.float32)
    np.testing.assert_array_equal(bits.decode(patterns), expected)
    np.testing.assert_array_equal(bits.encode(expected, "bfloat16"), patterns)
    np.testing.assert_array_equal(bits.find_nonfinite(patterns), ~np.isfinite(expected))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int8"])
def test_encoded_array_keeps_its_spec_and_values_on_a_device(device, dtype):
    spec = Spec((3, 5, 7), (80, 1, 9), dtype, alignment=8)
    array = generate_encoded(spec, seed=0)
    uploaded = upload_memory(device, spec, get_memory(array, spec))
    assert device.get_spec(uploaded).strides == spec.strides
    np.testing.assert_array_equal(device.download(uploaded).astype(np.float64), bits.decode(array))
    np.testing.assert_array_equal(device.download_bits(uploaded, array.dtype), array)


def test_bfloat16_probe_of_tensors_imports_neither_numpy_random_nor_ml_dtypes():
    pytest.importorskip("torch")
    script = """
        import torch, convlab
        from convlab.verification import VerificationResult, probe_algorithm
        problem = convlab.Problem.of((2, 4, 9, 7), (6, 4, 3, 2), bias=True, dtype="bfloat16", library="torch")
        algorithm = convlab.tuning.select_algorithm(problem, "torch").algorithm
        assert probe_algorithm(algorithm, problem) == VerificationResult()
        print(sorted({"numpy.random", "ml_dtypes"} & set(sys.modules)))
    """
    assert run_python(script).strip() == "[]"
