"""Triton kernels for the stages that the peers leave to their callers: sort, gather, activation and combine.

A pointer that is None is not read or written. Scales lie in slabs of `slab` rows, each stored block by block: a slab
of one row is the plain layout, and a longer one the transposed layout that DeepGEMM reads by TMA.
"""

import triton
import triton.language as tl

SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def _chunk_of_ids(ids: tl.tensor, slots: tl.tensor, experts: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """This program's ids, with `experts` for every slot that is skipped."""
    slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + slot, mask=slot < slots, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts)


@triton.jit(do_not_specialize=["slots", "experts"])
def count_slots(
    ids: tl.tensor, chunk_counts: tl.tensor, slots: tl.tensor, experts: tl.tensor,
    CHUNK: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    expert = _chunk_of_ids(ids, slots, experts, CHUNK)
    counts = tl.histogram(expert % BINS, BINS, mask=expert < experts)
    tl.store(chunk_counts + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["slots", "experts", "capacity"])
def place_slots(
    ids: tl.tensor, chunk_counts: tl.tensor, positions: tl.tensor, live_slots: tl.tensor, live_rows: tl.tensor,
    counts: tl.tensor, ends: tl.tensor, row_slots: tl.tensor, row_experts: tl.tensor, tile_experts: tl.tensor,
    slots: tl.tensor, experts: tl.tensor, capacity: tl.tensor,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BINS: tl.constexpr, ALIGN: tl.constexpr, SPARE: tl.constexpr,
) -> None:  # fmt: skip
    """Gives each slot of a chunk its row. Programs past the last chunk have no slots, and each pads one expert."""
    program, chunks, bins = tl.program_id(0), tl.cdiv(slots, CHUNK), tl.arange(0, BINS)
    if CHUNKS == 1:
        slot = tl.arange(0, CHUNK)
        expert = tl.load(ids + slot, mask=slot < slots, other=-1)
        local = (expert >= 0) & (expert < experts)
        total = tl.histogram(tl.where(local, expert, 0), BINS, mask=local)
        earlier, here = tl.zeros_like(total), total
    else:
        chunk = tl.arange(0, CHUNKS)[:, None]
        table = tl.load(chunk_counts + chunk * BINS + bins[None, :], mask=chunk < chunks, other=0)
        total = tl.sum(table, 0)
        earlier = tl.sum(tl.where(chunk < program, table, 0), 0)
        here = tl.load(chunk_counts + program * BINS + bins, mask=program < chunks, other=0)
    padded = tl.cdiv(total, ALIGN) * ALIGN
    starts = tl.where(capacity > 0, bins * capacity, tl.cumsum(padded, 0) - padded)

    if program < chunks:
        keys = tl.sort(_chunk_of_ids(ids, slots, experts, CHUNK) * CHUNK + tl.arange(0, CHUNK))
        sorted_slot = program * CHUNK + keys % CHUNK
        live = keys // CHUNK < experts
        owner = tl.where(live, keys // CHUNK, 0)
        rank = tl.arange(0, CHUNK) + tl.gather(earlier - (tl.cumsum(here, 0) - here), owner, 0)
        row = tl.gather(starts, owner, 0) + rank
        index = tl.gather(tl.cumsum(total, 0) - total, owner, 0) + rank
        tl.store(positions + sorted_slot, row, mask=live)
        tl.store(live_slots + index, sorted_slot, mask=live)
        tl.store(live_rows + index, row, mask=live)
        if row_slots is not None:
            tl.store(row_slots + row, sorted_slot, mask=live)
            tl.store(tile_experts + row // ALIGN, owner, mask=live & (rank % ALIGN == 0))
        if row_experts is not None:
            tl.store(row_experts + row, owner, mask=live)
    else:
        mine = program - chunks
        count, start = tl.sum(tl.where(bins == mine, total, 0)), tl.sum(tl.where(bins == mine, starts, 0))
        end = start + tl.cdiv(count, ALIGN) * ALIGN
        tl.store(counts + mine, count)
        tl.store(ends + mine, end)
        spare = start + count + tl.arange(0, SPARE)  # ALIGN need not be a power of two, as a range must.
        if row_slots is not None:
            tl.store(row_slots + spare, slots, mask=spare < end)
        if row_experts is not None:
            tl.store(row_experts + spare, -1, mask=spare < end)


@triton.jit
def _scale_offsets(row: tl.tensor, block: tl.tensor, blocks: tl.tensor, slab: tl.tensor) -> tl.tensor:
    return (row // slab * blocks + block) * slab + row % slab


@triton.jit(do_not_specialize=["live", "slab"])
def gather_rows(
    x: tl.tensor, x_scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, live_slots: tl.tensor,
    live_rows: tl.tensor, live: tl.tensor, slab: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = (HIDDEN + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) % tiles
    index = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    token = tl.load(live_slots + index, mask=index < live, other=0)[:, None] // TOP_K
    row = tl.load(live_rows + index, mask=index < live, other=0)[:, None]
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (index < live)[:, None] & (column < HIDDEN)
    codes = tl.load(x + token.to(tl.int64) * HIDDEN + column, mask=inside)
    if x_scales is not None:
        blocks = (HIDDEN + SCALE_BLOCK - 1) // SCALE_BLOCK
        block = tile * (COLUMNS // SCALE_BLOCK) + tl.arange(0, COLUMNS // SCALE_BLOCK)[None, :]
        scaled = (index < live)[:, None] & (block < blocks)
        scales = tl.load(x_scales + token * blocks + block, mask=scaled)
        tl.store(out_scales + _scale_offsets(row, block, blocks, slab), scales, mask=scaled)
    tl.store(out + row.to(tl.int64) * HIDDEN + column, codes, mask=inside)


@triton.jit(do_not_specialize=["live", "slab"])
def activate_rows(
    gate_up: tl.tensor, out: tl.tensor, out_scales: tl.tensor, live_rows: tl.tensor, live: tl.tensor, slab: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = (WIDTH + SCALE_BLOCK - 1) // SCALE_BLOCK
    block = tl.program_id(0) % blocks
    index = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)
    row = tl.load(live_rows + index, mask=index < live, other=0)
    column = block * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]
    inside = (index < live)[:, None] & (column < WIDTH)
    start = row.to(tl.int64)[:, None] * WIDTH
    gate = tl.load(gate_up + 2 * start + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * up
    if out_scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1) / 448.0, 2.0**-126)
        tl.store(out_scales + _scale_offsets(row, block, blocks, slab), scale, mask=index < live)
        values *= (1.0 / scale)[:, None]
    tl.store(out + start + column, values.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["experts"])
def combine_rows(
    rows: tl.tensor, ids: tl.tensor, positions: tl.tensor, weights: tl.tensor, out: tl.tensor, experts: tl.tensor,
    TOP_K: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `positions` the rows are in slot order, and without `weights` they are weighted already."""
    tiles = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // tiles
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        expert = tl.load(ids + slot)
        local = (expert >= 0) & (expert < experts)
        row = slot if positions is None else tl.load(positions + slot)
        values = tl.load(rows + row.to(tl.int64) * HIDDEN + column, mask=local & (column < HIDDEN), other=0.0)
        total += values.to(tl.float32) * (1.0 if weights is None else tl.load(weights + slot))
    tl.store(out + token.to(tl.int64) * HIDDEN + column, total.to(out.dtype.element_ty), mask=column < HIDDEN)
