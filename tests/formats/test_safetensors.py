import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file, save_file

from jgemma.formats import safetensors
from jgemma.formats.checkpoint import Arrays, same

ARRAYS = arrays(
    st.sampled_from(["bool", "uint8", "float16", "float32", "int64"]),
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text("ab.é", min_size=1), ARRAYS, max_size=4))
def test_agrees_with_the_library(tmp_path_factory, given_arrays):
    folder = tmp_path_factory.mktemp("files")
    safetensors.write(folder / "ours", Arrays(given_arrays), list(given_arrays))
    save_file(given_arrays, folder / "theirs")
    written, read = load_file(folder / "ours"), safetensors.Safetensors([folder / "theirs"])
    assert written.keys() == read.tensors.keys() == given_arrays.keys()
    for name, array in given_arrays.items():
        assert same(written[name], array)
        assert same(read.read(name), array)
        if array.ndim and len(array):
            np.testing.assert_array_equal(read.read(name, slice(1, 3)), array[1:3])
