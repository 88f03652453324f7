import subprocess
import sys

import fbgemm_gpu  # noqa: F401 - registers torch.ops.fbgemm
import numpy as np
import pytest
import torch

from ps_core.arrays import BFLOAT16
from ps_core.errors import InvalidInputError
from ps_core.quantize import contain_overflow, decode_rows, encode_rows

pytestmark = pytest.mark.torchrec

BITS = {"int8": 8, "int4": 4}


def awkward_rows(dim):
    rng = np.random.default_rng(dim)
    normal = rng.standard_normal((40, dim))
    parts = [normal * 10.0**power for power in (-44, -38, -9, -7, -5, -2, 0, 3, 4, 5, 8, 37)]
    parts += [normal * 1e-4 + centre for centre in (1, -1, 0.1, 1000.3, -1000.3, 65519, 70000)]
    parts += [np.full((1, dim), value) for value in (0.0, -0.0, 0.1, -0.1, 1, 65504, -1e9)]
    parts += [rng.choice([zero, 1.0, 2.0, 3.0], (40, dim)) for zero in (0.0, -0.0)]
    ties = rng.integers(0, 511, (40, dim)) / 2
    ties[:, 0], ties[:, -1] = 0, 255
    return np.concatenate([*parts, ties]).astype(np.float32)


def by_fbgemm(rows, encoding):
    quantize = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
    return quantize(torch.from_numpy(rows), BITS[encoding]).numpy()


@pytest.mark.parametrize("encoding", BITS)
@pytest.mark.parametrize("dim", [4, 8, 12, 28, 64, 100, 256])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_quantized_rows_are_fbgemms_bytes(encoding, dim, dtype):
    with np.errstate(over="ignore"):
        rows = awkward_rows(dim).astype(dtype)
    rows = rows[np.isfinite(rows).all(axis=1)]
    signs = [((rows == 0) & (np.signbit(rows) == sign)).any(axis=1) for sign in (False, True)]
    rows = rows[~(signs[0] & signs[1] & (rows >= 0).all(axis=1))]  # see the next test
    given = rows.astype(np.float32) if dtype is BFLOAT16 else rows
    np.testing.assert_array_equal(encode_rows(rows, encoding), by_fbgemm(given, encoding))


@pytest.mark.parametrize("encoding", BITS)
def test_rows_whose_minimum_is_both_zeros_differ_at_most_in_the_sign_of_the_bias(encoding):
    rows = np.random.default_rng(0).choice([0.0, -0.0, 1.0, 2.0], (200, 28)).astype(np.float32)
    ours, theirs = encode_rows(rows, encoding), by_fbgemm(rows, encoding)
    assert decode_rows(ours, encoding, 28).tobytes() == decode_rows(theirs, encoding, 28).tobytes()
    np.testing.assert_array_equal(ours[:, :-1], theirs[:, :-1])


@pytest.mark.parametrize("encoding", BITS)
def test_decoding_gives_fbgemms_values(encoding):
    fused = by_fbgemm(np.random.default_rng(0).standard_normal((500, 24), np.float32), encoding)
    dequantize = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat
    expected = dequantize(torch.from_numpy(fused), BITS[encoding]).numpy()
    np.testing.assert_array_equal(decode_rows(fused, encoding, 24), expected)


@pytest.mark.parametrize("dim", [3, 7, 35])
def test_int4_pads_an_odd_row_with_a_zero_nibble(dim):
    rows = np.random.default_rng(1).standard_normal((50, dim), np.float32)
    # FBGEMM refuses an odd width. Repeating a value changes neither the scale nor the bias.
    expected = by_fbgemm(np.hstack((rows, rows[:, :1])), "int4")
    expected[:, -5] &= 15
    fused = encode_rows(rows, "int4")
    np.testing.assert_array_equal(fused, expected)
    assert np.abs(decode_rows(fused, "int4", dim) - rows).max() < 0.3


def test_strided_rows_are_encoded_and_left_as_they_were():
    rows = np.random.default_rng(2).standard_normal((9000, 32), np.float32)[::2, :16]
    before = rows.copy()
    np.testing.assert_array_equal(encode_rows(rows, "int8"), by_fbgemm(before, "int8"))
    np.testing.assert_array_equal(rows, before)


def test_float16_rounds_as_torch_does():
    rows = awkward_rows(8)
    assert encode_rows(rows, "float16").tobytes() == torch.tensor(rows).half().numpy().tobytes()


@pytest.mark.parametrize("encoding", ["exact", "float16", "int8", "int4"])
def test_no_rows_stay_no_rows(encoding):
    encoded = encode_rows(np.empty((0, 5), np.float32), encoding)
    assert decode_rows(encoded, encoding, 5).shape == (0, 5)


@pytest.mark.filterwarnings("error")
def test_a_non_finite_row_spoils_only_itself():
    rows = np.array([[np.nan, 1], [np.inf, 1], [0, 255]], np.float32)
    decoded = decode_rows(encode_rows(rows, "int8"), "int8", 2)
    assert not np.isfinite(decoded[:2]).any()
    assert decoded[2].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("encoding", "served"),
    [
        ("float16", [[-65504, 1], [0, 65504], [0, 15]]),
        ("int8", [[0, 0], [0, 0], [0, 15]]),
        ("int4", [[0, 0], [0, 0], [0, 15]]),
    ],
)
def test_rows_that_overflow_are_counted_and_made_finite(encoding, served):
    encoded = encode_rows(np.array([[-7e4, 1], [0, 1e9], [0, 15]], np.float32), encoding)
    encoded.flags.writeable = False
    rows, count = contain_overflow(encoded, encoding)
    np.testing.assert_allclose(decode_rows(rows, encoding, 2), served, rtol=1e-3)
    assert (count, rows[2].tobytes()) == (2, encoded[2].tobytes())


def test_a_wrong_encoding_or_width_is_refused():
    with pytest.raises(InvalidInputError, match="use one of exact, float16, int8, int4"):
        encode_rows(np.ones((1, 4), np.float32), "int2")
    with pytest.raises(InvalidInputError, match="not int4 rows of 4 values"):
        decode_rows(np.ones((1, 8), np.uint8), "int4", 4)


def test_importing_it_loads_neither_numba_nor_torch():
    code = (
        "import sys, ps_core.quantize; sys.exit('numba' in sys.modules or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
