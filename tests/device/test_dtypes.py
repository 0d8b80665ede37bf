import ml_dtypes
import numpy as np
import pytest

import npuloop as npu
from npuloop import DataType

NUMBERS_BY_SIZE = {
    0: {-1, 13},
    1: {2, 4, 12, 34, 35, 36, 37, 29, 30},
    2: {1, 6, 7, 27},
    4: {0, 3, 8, 33},
    8: {9, 10, 11, 16, 38, 39, 40, 41},
    16: {17},
}
SUB_BYTE = {29: 4, 30: 1, 38: 6, 39: 6, 40: 4, 41: 4}


def test_numbers_sizes_and_widths_are_the_vendors():
    assert {t.value for t in DataType} == set().union(*NUMBERS_BY_SIZE.values())
    for dtype in DataType:
        assert dtype.value in NUMBERS_BY_SIZE[dtype.size]
        assert dtype.bits == SUB_BYTE.get(dtype.value, 8 * dtype.size)
        if dtype.numpy is not None:
            assert dtype.numpy.itemsize == (dtype.bits + 7) // 8


@pytest.mark.parametrize("spelling", [27, "bf16", "bfloat16", ml_dtypes.bfloat16, DataType.BF16])
def test_a_type_is_found_by_any_spelling(spelling):
    assert DataType(spelling) is DataType.BF16


@pytest.mark.parametrize("spelling", [5, "float17", object, None, "U3", DataType.STRING])
def test_other_types_are_refused(dev, spelling):
    with pytest.raises(npu.ArgumentError, match="dtype: expected") as raised:
        dev.empty(4, spelling)
    assert raised.value.code == 100026


@pytest.mark.parametrize("dtype", [t for t in DataType if t.numpy is not None], ids=str)
def test_every_numpy_backed_type_makes_the_round_trip(dev, dtype):
    array = np.ones((3, 5), np.float32).astype(dtype.numpy)
    tensor = dev.tensor(array)
    assert tensor.dtype == array.dtype
    assert tensor.numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize(("dtype", "nbytes"), [("int4", 51), ("uint1", 13), ("float6_e2m3", 76)])
def test_sub_byte_tensors_are_accounted_packed(dev, dtype, nbytes):
    assert dev.empty(101, dtype).nbytes == nbytes


def test_a_type_that_numpy_lacks_can_be_held_but_not_read(dev):
    tensor = dev.empty(1000, DataType.FLOAT4_E1M2)
    assert (tensor.dtype, npu.current().stats.memory_bytes) == (DataType.FLOAT4_E1M2, 544)
    with pytest.raises(npu.ArgumentError, match="numpy has no type for float4_e1m2"):
        tensor.numpy()
