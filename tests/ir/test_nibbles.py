import pickle

import numpy as np
import pytest

from halfstep.ir.nibbles import INT4, UINT4, nibbles_in, paired_rows
from halfstep.ir.tensors import to_raw

PAIRS = np.random.default_rng(0).integers(0, 256, (7, 5), np.uint8)
UNSIGNED = np.stack([PAIRS % 16, PAIRS // 16], -1).reshape(7, 10).astype(int)
FORMS = [(UINT4, 0, UNSIGNED), (INT4, 0, (UNSIGNED + 8) % 16 - 8), (INT4, 0x88, UNSIGNED - 8)]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "flipped", "values"), FORMS)
def test_packed_values_stand_in_for_their_array(dtype, flipped, values, is_transposed):
    packed, array = nibbles_in(PAIRS, dtype, flipped), values.astype(dtype)
    packed, array = (packed.T, array.T) if is_transposed else (packed, array)

    assert (packed.shape, packed.dtype, packed.nbytes) == (array.shape, dtype, 35)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(packed)).astype(int), array.astype(int))
    np.testing.assert_array_equal(packed[2:4] * np.float32(2), array[2:4] * np.float32(2))
    np.testing.assert_array_equal(to_raw(packed), to_raw(array))
    for start, stop in (0, 7), (1, 4), (2, 7), (3, 4):
        expected = [to_raw(row) for row in array[start:stop]]
        np.testing.assert_array_equal(paired_rows(packed, start, stop), expected)
        np.testing.assert_array_equal(paired_rows(array, start, stop), expected)
