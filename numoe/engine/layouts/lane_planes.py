"""Weights of a GGUF type as the FMA kernels read them. `numoe.ops.fma.layout` defines the order of the bytes."""

from dataclasses import dataclass

from numoe.arrays.host import host_array, host_tensor
from numoe.arrays.place import Place
from numoe.arrays.tensor import Encoded
from numoe.engine.layouts import WeightLayout
from numoe.ops.arguments import packed_bytes
from numoe.ops.fma.layout import pack, unpack


@dataclass(frozen=True)
class LanePlanes(WeightLayout):
    """A packed row may be a little longer than a stored one, which only its stride shows."""

    packs_from_host = True

    def pack(self, plain: Encoded, memory: Place) -> Encoded:
        data = plain.data
        packed = memory.copy_of(pack(host_array(data), plain.format.element, plain.shape[2]))
        strides = *packed.strides[:2], data.dtype.itemsize
        return plain._replace(data=packed._replace(shape=data.shape, strides=strides, dtype=data.dtype))

    def unpack(self, packed: Encoded, memory: Place) -> Encoded:
        rows = unpack(memory.read(packed_bytes(packed.data)), packed.format.element, packed.shape[2])
        return packed._replace(data=host_tensor(rows.view(packed.data.dtype)))
