import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuloop as npu
from npuloop.device.footprint import Footprint
from npuloop.device.layout import Layout


def elements(layout):
    steps = np.indices(layout.shape, sparse=True)
    return layout.offset + sum((i * s for i, s in zip(steps, layout.strides, strict=True)), 0)


@st.composite
def views(draw):
    """A layout, and numpy's view of the element numbers made by the same steps."""
    shape = draw(arrays.array_shapes(max_dims=4, max_side=6))
    layout, array = Layout.dense(shape), np.arange(np.prod(shape)).reshape(shape)
    for _ in range(2):
        key = draw(arrays.basic_indices(array.shape, allow_newaxis=True))
        layout, array = layout.index(key), np.asarray(array[key])
        axes = draw(st.permutations(range(array.ndim)))
        layout, array = layout.transpose(axes), array.transpose(axes)
    return layout, array


@settings(derandomize=True, max_examples=300, deadline=None)
@given(views())
def test_views_and_their_footprints_match_numpy(view):
    layout, array = view
    assert layout.shape == array.shape
    assert np.array_equal(elements(layout), array)
    assert layout.contiguous == array.flags.c_contiguous
    strides = tuple(2 * stride for stride in layout.strides)
    starts, run = Footprint.of(2 * layout.offset, layout.shape, strides, 2).runs()
    covered = {byte for start in starts for byte in range(start, start + run)}
    assert covered == {2 * element + byte for element in array.flat for byte in (0, 1)}


def test_reshape_gives_a_view_or_refuses(dev):
    array = np.arange(48, dtype=np.int32).reshape(6, 8)
    tensor = dev.tensor(array)
    assert np.array_equal(tensor[1:].reshape(-1, 4).numpy(), array[1:].reshape(-1, 4))
    assert np.array_equal(tensor[:, :4].reshape((2, 3, 4)).numpy(), array[:, :4].reshape(2, 3, 4))
    with pytest.raises(npu.ArgumentError, match=r"no view of shape \(48,\)"):
        tensor.T.reshape(48)
    with pytest.raises(npu.ArgumentError, match="size 48"):
        tensor.reshape(7, 7)


@pytest.mark.parametrize("key", [4, -5, [0, 1], True, 1.5, (0, 0, 0), (..., ...), slice(0, 1, 0)])
def test_only_basic_indices_in_range_are_taken(dev, key):
    with pytest.raises(IndexError, match="index: expected"):
        dev.empty((4, 4), np.float32)[key]


def test_a_tensor_describes_itself(dev):
    image = dev.empty((2, 3, 4, 5), np.float16, format="nchw")
    assert repr(image) == "<Tensor 'image' float16[2, 3, 4, 5] on device 0 NCHW>"
    assert repr(image[1, :, 0]) == (
        "<Tensor 'image' float16[3, 5] on device 0 strides=(20, 1) offset=60>"
    )
    assert image[1].address == image.address + 120
    assert repr(npu.pinned_empty(3, "int8", "h")) == "<Tensor 'h' int8[3] pinned>"
