"""Where a thread is, and how lanes, warps and neighbouring kernels meet. Warp-wide operations need all 32 lanes."""

from ptx.language import Operation, Words, b32, device_function, f32, instruction, int32, only_where, pred, select

WARP = 32
WARPGROUP = 128

thread_index = instruction("mov.u32 $0, %tid.x;", b32, pure=True)
lane_index = instruction("mov.u32 $0, %laneid;", b32, pure=True)
block_index = instruction("mov.u32 $0, %ctaid.x;", b32, pure=True)
block_count = instruction("mov.u32 $0, %nctaid.x;", b32, pure=True)
lanes_below = instruction("mov.u32 $0, %lanemask_lt;", b32, pure=True)

from_lane = instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", b32, b32, b32)
float_from_lane = instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", f32, f32, b32)
exchange = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", f32, f32, b32)  # With lane ^ distance.
_exchange_word = instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", b32, b32, b32)
_from_below = instruction("shfl.sync.up.b32 $0, $1, $2, 0, -1;", b32, b32, b32)
ballot = instruction("vote.sync.ballot.b32 $0, $1, -1;", b32, pred)
lanes_with_same = instruction("match.any.sync.b32 $0, $1, -1;", b32, b32)
warp_largest = instruction("redux.sync.max.s32 $0, $1, -1;", b32, b32)
warp_smallest = instruction("redux.sync.min.s32 $0, $1, -1;", b32, b32)
warp_total = instruction("redux.sync.add.s32 $0, $1, -1;", b32, b32)
elect_one = instruction("elect.sync _|$0, -1;", pred)

sync_warp = instruction("bar.warp.sync -1;")
sync_block = instruction("bar.sync 0;")
sync_threads = instruction("bar.sync 1, $0;", None, b32)  # As many of the block as are named.

wait_for_previous_kernel = only_where(lambda target: target.dependent_launch, instruction("griddepcontrol.wait;"))
let_next_kernel_start = only_where(
    lambda target: target.dependent_launch, instruction("griddepcontrol.launch_dependents;")
)


def set_registers(change: str, count: int) -> Operation:
    """Gives back ("dec") or takes ("inc") registers until each thread of the warpgroup has `count`."""
    return instruction(f"setmaxnreg.{change}.sync.aligned.u32 {count};")


@device_function
def warp_index() -> int:
    # The shuffle tells the assembler that all lanes agree, so it can use uniform registers.
    return from_lane(thread_index() >> 5, 0)


@device_function
def _trade(first: int, second: int, distance: int) -> tuple[int, int]:
    """The lower lane's second word for the upper lane's first."""
    is_upper = lane_index() & distance != 0
    received = _exchange_word(select(is_upper, first, second), distance)
    return select(is_upper, received, first), select(is_upper, second, received)


@device_function
def transposed_in_quad(words: Words) -> Words:
    """Lane q's word i becomes lane i's word q, among each four lanes."""
    first, second = _trade(words[0], words[1], 1)
    third, fourth = _trade(words[2], words[3], 1)
    first, third = _trade(first, third, 2)
    second, fourth = _trade(second, fourth, 2)
    return first, second, third, fourth


@device_function
def running_total(value: int) -> int:
    """The sum of `value` over this lane and those below it."""
    for step in range(5):
        value = int32(value + select(lane_index() >= 1 << step, _from_below(value, 1 << step), 0))
    return value
