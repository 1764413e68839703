"""What the tensor memory accelerator needs to know about an array."""

from dataclasses import dataclass

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMap:
    """A tiled view of global memory, before a device encodes it. Axes are listed innermost first, as in PTX."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, for every axis but the innermost, which is dense.
    box: tuple[int, ...]
    swizzle: int = 0  # 0, 32, 64 or 128 bytes.
    # Bytes hold two FP4 elements, and each 8 of them are spread over 16 in shared memory. Shape and box still count
    # bytes of global memory; a kernel's innermost coordinate counts elements.
    padded_fp4: bool = False
    base: int | None = None  # As for a `Buffer`: the address then counts from one that only a run knows.

    @property
    def extent(self) -> range:
        """The bytes that the map covers, counted from its address."""
        outer = sum((size - 1) * stride for size, stride in zip(self.shape[1:], self.strides, strict=True))
        return range(outer + self.shape[0] * self.itemsize)
