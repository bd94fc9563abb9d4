"""How large the rows of an Arrow array are, without making Python objects of them."""

from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute, types

Sizes = NDArray[np.int64]

# Items and fields count roughly as in JSON, so that a row of countless empty ones is large too.
_ITEM = 1
_FIELD = 4


def _numbers(array: Any) -> Sizes:
    return np.asarray(array.fill_null(0), np.int64)


def sizes(array: Any) -> Sizes:
    """For each value, the characters of its text and the bytes of its binary data, however it is nested or encoded."""
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return sizes(array.storage)
    if types.is_dictionary(kind):
        used = array.indices.dictionary_encode(null_encoding="encode")
        return sizes(array.dictionary.take(used.dictionary))[_numbers(used.indices)]
    if types.is_run_end_encoded(kind):
        return sizes(compute.run_end_decode(array))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return sizes(array.cast(pyarrow.large_string() if types.is_string_view(kind) else pyarrow.large_binary()))
    if types.is_string(kind) or types.is_large_string(kind):
        return _numbers(compute.utf8_length(array))
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _numbers(compute.binary_length(array))
    if types.is_struct(kind):
        names = sum(len(field.name) + _FIELD for field in kind)
        return sum(map(sizes, array.flatten()), np.full(len(array), names, np.int64))
    if types.is_map(kind):
        return sizes(array.view(pyarrow.list_(pyarrow.struct([kind.key_field, kind.item_field]))))
    if types.is_union(kind):
        array = array.take(np.arange(len(array)))  # a slice's members and type codes are those of the whole
        members = [sizes(array.field(number)) for number in range(kind.num_fields)]
        places = array.offsets.to_pylist() if kind.mode == "dense" else range(len(array))
        chosen = map(kind.type_codes.index, array.type_codes.to_pylist())
        return np.array([members[member][place] for member, place in zip(chosen, places, strict=True)], np.int64)
    if types.is_nested(kind):  # a list of some kind
        lengths = _numbers(compute.list_value_length(array))
        running = np.zeros(lengths.sum() + 1, np.int64)
        np.cumsum(sizes(array.flatten()), out=running[1:])
        return np.diff(running[np.cumsum(lengths)], prepend=0) + _ITEM * lengths
    return np.broadcast_to(np.int64(1), len(array))
