"""How a GGUF matrix lies in the GPU's memory, and the packing that puts it so.

A warp takes a *tile* of 32 rows, a row for each lane, and walks along K by *chunks* of 32 columns. A chunk is a few
*planes*, each with 2 to 16 neighbouring bytes for each lane, so that every load of the warp is one dense stretch. The
eight chunks of a segment follow one another, after a header if the type has factors for a whole segment.

A codebook's entries are spelled out, as an index into the type's few levels for each weight, so no kernel reads one.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from emulate.formats.elements import element_named
from emulate.formats.ggml import BLOCK_TYPES, FLOAT_TYPES, SEGMENT, BlockType, halves_at
from emulate.jit import run_jobs

TILE = CHUNK = 32
CHUNKS = SEGMENT // CHUNK
PAIRS = CHUNK // 2  # Neighbouring codes share a word, one in each half, and are taken from it together.
WIDEST_LOAD = 16
_VALUES_AT_ONCE = 1 << 19
_LARGEST_EXPONENT = 231  # Of E8M0. A decoder multiplies the scale by 2^24.


class LaneBytes(NamedTuple):
    """The sizes of a segment's header and of a chunk's planes, for each lane."""

    header: int
    planes: tuple[int, ...]

    @property
    def chunk_bytes(self) -> int:
        return TILE * sum(self.planes)

    @property
    def segment_bytes(self) -> int:
        return TILE * self.header + CHUNKS * self.chunk_bytes

    def row_bytes(self, columns: int) -> int:
        return columns // SEGMENT * self.header + columns // CHUNK * sum(self.planes)


def high_bits(kind: BlockType) -> int:
    """Codes of under 8 bits are a plane of nibbles, and a plane with this many more bits of each."""
    return max(kind.codes.bits - 4, 0) % 4


def nibble_words_stored(kind: BlockType) -> int:
    """Of a chunk's four. Narrow codes leave room in the first words' nibbles for the other words."""
    return kind.codes.bits if kind.has_levels or kind.codes.bits == 2 else 4


def integers_in_a_chunk(kind: BlockType) -> int:
    """A scale for each half; or else a scale and a minimum, for the chunk or for each half."""
    return 2 * kind.groups // CHUNKS if kind.mins else 2


def high_place(pair: int, bits: int) -> tuple[int, int]:
    """The word that holds a pair's high bits, and where in each half. One shift brings two pairs' into place."""
    word, couple = divmod(pair // 2, 8 // bits)
    byte, within = divmod(couple * bits, 4)
    return word, 8 * byte + within + 4 * (pair % 2)


@cache
def layout_of(name: str) -> LaneBytes:
    if name in FLOAT_TYPES:
        return LaneBytes(0, (WIDEST_LOAD,) * (CHUNK * element_named(FLOAT_TYPES[name]).bits // 8 // WIDEST_LOAD))
    kind = BLOCK_TYPES[name]
    codes = (WIDEST_LOAD, WIDEST_LOAD if kind.codes.bits == 8 else 4 * high_bits(kind))
    if (words := nibble_words_stored(kind)) < 4:
        codes = 8, 4 * words - 8
    factors = integers_in_a_chunk(kind) if kind.scales else 2 if kind.m is None else 4
    return LaneBytes(4 if kind.scales else 0, (*filter(None, codes), factors))


def pack(data: np.ndarray, name: str, columns: int) -> np.ndarray:
    """uint8 [E, N, bytes] from a file's [E, N, ...]. Only whole tiles of the result have a meaning."""
    layout = layout_of(name)
    experts, rows, _ = data.shape
    packed = np.empty((experts, rows, layout.row_bytes(columns)), np.uint8)
    height = TILE * max(1, _VALUES_AT_ONCE // (TILE * columns))
    slabs = [(expert, slice(start, start + height)) for expert in range(experts) for start in range(0, rows, height)]
    run_jobs([partial(_pack_slab, data[slab], name, columns, packed[slab]) for slab in slabs], 32 * data.size)
    return packed


def _pack_slab(data: np.ndarray, name: str, columns: int, packed: np.ndarray) -> None:
    layout = layout_of(name)
    tiles = len(data) // TILE
    header, chunks = (None, data) if name in FLOAT_TYPES else _lane_bytes(BLOCK_TYPES[name], data)
    chunks = np.ascontiguousarray(chunks).view(np.uint8).reshape(tiles, TILE, columns // CHUNK, -1)
    planes = np.split(chunks, np.cumsum(layout.planes[:-1]), axis=3)
    body = np.concatenate([_by_lane(plane) for plane in planes], axis=2)
    if header is not None:
        headers = _by_lane(header.view(np.uint8).reshape(tiles, TILE, -1, layout.header))
        body = np.concatenate([headers, body.reshape(*headers.shape[:2], -1)], axis=2)
    packed[...] = body.reshape(packed.shape)


def _by_lane(plane: np.ndarray) -> np.ndarray:
    """From [tiles, lanes, steps, bytes] to [tiles, steps, the bytes of all lanes]."""
    tiles, _, steps, size = plane.shape
    whole = np.ascontiguousarray(plane).view(f"V{size}")[..., 0]
    return np.ascontiguousarray(whole.swapaxes(1, 2)).view(np.uint8).reshape(tiles, steps, TILE * size)


def _lane_bytes(kind: BlockType, data: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Each segment's header, and each chunk's planes side by side."""
    blocks = kind.blocks(data)
    factors = _factors_of(kind, blocks)
    codes = _code_planes(kind, kind.codes.unsigned(blocks).reshape(-1, PAIRS, 2, len(blocks)))
    codes = np.ascontiguousarray(codes.reshape(-1, len(blocks)).T).reshape(-1, codes.shape[1])
    if kind.scales is None:
        return None, np.hstack([codes, factors.view(np.uint8)])
    integers = np.stack([field.read(blocks) for field in (kind.scales, kind.mins) if field], axis=2).astype(np.int8)
    by_chunk = integers.view(np.uint8).reshape(len(codes), -1)
    repeats = integers_in_a_chunk(kind) // by_chunk.shape[1]
    return factors[:, [0, -1]].copy(), np.hstack([codes, by_chunk.repeat(repeats, axis=1)])


def _factors_of(kind: BlockType, blocks: np.ndarray) -> np.ndarray:
    """Each block's one or two, in 16 bits."""
    if kind.d_is_exponent:
        return checked_exponents(kind, blocks).astype(np.uint16)
    factors = np.hstack([halves_at(blocks, offset) for offset in (kind.d, kind.m) if offset is not None])
    if np.isinf(factors).any():
        raise ValueError(f"a block of {kind.name} weights has an infinite scale; only backend 'emulate' takes those")
    return factors


def checked_exponents(kind: BlockType, blocks: np.ndarray) -> np.ndarray:
    exponents = blocks[:, kind.d, None]
    if exponents.max(initial=0) > _LARGEST_EXPONENT:
        raise ValueError(f"a block of {kind.name} weights has a scale above 2^104; only backend 'emulate' takes those")
    return exponents


def _code_planes(kind: BlockType, pairs: np.ndarray) -> np.ndarray:
    """[chunks, bytes, blocks] from the codes as [chunks, pairs, 2, blocks]."""
    chunks = len(pairs)
    blocks = pairs.shape[-1]
    bits = high_bits(kind)
    if kind.codes.bits < 8 and not kind.has_levels:
        low = pairs[:, 0::2] & 0xF | pairs[:, 1::2] * 16
        high = np.zeros((chunks, bits, 2, 2, blocks), np.uint8)
        for pair in range(PAIRS if bits else 0):
            word, place = high_place(pair, bits)
            high[:, word, :, place // 8] |= (pairs[:, pair] >> 4) * (1 << place % 8)
    else:
        low, high = pairs, np.empty((chunks, 0, blocks), np.uint8)
    # A word's lower half holds the first codes of its pairs, and its upper half the second ones.
    low = low.reshape(chunks, -1, 2, 2, blocks).swapaxes(2, 3).reshape(chunks, -1, blocks)
    if kind.has_levels:  # Each nibble becomes a byte when it is looked up.
        low = low[:, 0::2] | low[:, 1::2] * 16
    return np.concatenate([_folded(low, nibble_words_stored(kind)), high.reshape(chunks, 4 * bits, blocks)], axis=1)


def _folded(nibbles: np.ndarray, words: int) -> np.ndarray:
    """Along axis 1, the 16 bytes of a chunk's nibbles in so many words."""
    kept, rest = np.split(nibbles, [4 * words], axis=1)
    if words == 3:  # Word i takes bit i of the last word's nibbles.
        return kept | np.concatenate([(rest >> bit & 0x11) * 8 for bit in range(3)], axis=1)
    return kept | rest * 4 if words == 2 else nibbles


def _unfolded(folded: np.ndarray, words: int) -> np.ndarray:
    if words == 3:
        last = np.bitwise_or.reduce([(word & 0x88) >> 3 - bit for bit, word in enumerate(np.split(folded, 3, axis=1))])
        return np.hstack([folded & 0x77, last])
    return np.hstack([folded & 0x33, folded >> 2 & 0x33]) if words == 2 else folded


def unpack(packed: np.ndarray, name: str, columns: int) -> np.ndarray:
    """Rows of the file's type with the same values, from the bytes that `pack` gave."""
    layout = layout_of(name)
    experts, rows, _ = packed.shape
    tiles = experts * rows // TILE
    steps = columns // (SEGMENT if layout.header else CHUNK)
    headers, body = np.split(packed.reshape(tiles, steps, -1), [TILE * layout.header], axis=2)
    planes = np.split(body.reshape(tiles, columns // CHUNK, -1), TILE * np.cumsum(layout.planes[:-1]), axis=2)
    chunks = np.concatenate([_by_row(plane) for plane in planes], axis=3)
    if name not in FLOAT_TYPES:
        chunks = _blocks_of(BLOCK_TYPES[name], _by_row(headers), chunks.reshape(-1, chunks.shape[3]))
    return chunks.reshape(experts, rows, -1)


def _by_row(plane: np.ndarray) -> np.ndarray:
    """The inverse of `_by_lane`."""
    tiles, steps, size = plane.shape
    return np.ascontiguousarray(plane.reshape(tiles, steps, TILE, size // TILE).swapaxes(1, 2))


def _blocks_of(kind: BlockType, headers: np.ndarray, chunks: np.ndarray) -> np.ndarray:
    """The inverse of `_lane_bytes`."""
    planes, last = np.split(chunks, [-layout_of(kind.name).planes[-1]], axis=1)
    codes = _codes_of(kind, planes).reshape(-1, kind.values)
    blocks = np.zeros((len(codes), kind.size), np.uint8)
    kind.codes.write(blocks, kind.levels[codes] if kind.has_levels else codes.astype(int) - kind.codes.zero)
    if kind.d_is_exponent:
        blocks[:, kind.d] = last[:, 0]
        return blocks
    factors = (headers if kind.scales else last.copy()).view(np.float16).reshape(len(blocks), -1)
    for column, offset in enumerate(offset for offset in (kind.d, kind.m) if offset is not None):
        halves_at(blocks, offset)[:, 0] = factors[:, column]
    fields = [field for field in (kind.scales, kind.mins) if field]
    for column, field in enumerate(fields):
        integers = last.astype(np.int8).astype(int).reshape(len(blocks), kind.groups, -1)
        field.write(blocks, integers[..., column])
    return blocks


def _codes_of(kind: BlockType, planes: np.ndarray) -> np.ndarray:
    """The inverse of `_code_planes`: [chunks, pairs, 2] from [chunks, bytes]."""
    chunks = len(planes)
    bits = high_bits(kind)
    low, high = np.split(planes, [planes.shape[1] - 4 * bits], axis=1)
    low = _unfolded(low, nibble_words_stored(kind))
    if kind.has_levels:
        low = np.stack([low & 0xF, low >> 4], axis=2)
    low = low.reshape(chunks, -1, 2, 2).swapaxes(2, 3).reshape(chunks, -1, 2)
    if kind.codes.bits == 8 or kind.has_levels:
        return low
    pairs = np.stack([low & 0xF, low >> 4], axis=2).reshape(chunks, PAIRS, 2)
    high = high.reshape(chunks, bits, 2, 2)
    for pair in range(PAIRS if bits else 0):
        word, place = high_place(pair, bits)
        pairs[:, pair] |= (high[:, word, :, place // 8] >> place % 8 & (1 << bits) - 1) << 4
    return pairs
