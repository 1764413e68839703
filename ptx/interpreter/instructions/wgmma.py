"""`wgmma`: a warpgroup's asynchronous matrix products. Until its wait, one holds its registers and shared operands."""

from collections.abc import Callable

import numpy as np

from emulate.architectures import ARCHITECTURES
from ptx.interpreter import usage
from ptx.interpreter.block import Block, Run, Unit
from ptx.interpreter.decoder import Instruction, instruction
from ptx.interpreter.errors import Fault, Kind
from ptx.interpreter.instructions import fragments
from ptx.interpreter.instructions.collectives import aligned, uniform
from ptx.interpreter.instructions.descriptors import Descriptor, Reader
from ptx.interpreter.instructions.elements import K_BYTES, element_name, negated
from ptx.interpreter.instructions.fragments import INPUT_TYPES
from ptx.interpreter.instructions.groups import PENDING_COUNTS, CommitGroups
from ptx.interpreter.lanes import Lanes, first_thread, lanes_of, teams
from ptx.interpreter.syntax import Register, Step, Vector
from ptx.interpreter.types import DTYPES, WARP, WARPGROUP, width

M = 64
Held = dict[Register, tuple[int, int]]  # The time and pc of the last product that uses each register.
ReadMatrix = Callable[[Block, Lanes], np.ndarray]


class TensorCores(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.groups = CommitGroups(block.threads)
        self.fenced = 0  # The threads that have run a wgmma.fence.
        # By warpgroup's mask. Accumulators may not be touched; the registers of A may still be read.
        self.accumulators: dict[int, Held] = {}
        self.inputs: dict[int, Held] = {}

    def agent(self, warpgroup: Lanes) -> int:
        return self.block.clocks.agents(f"a wgmma of warpgroup {warpgroup.first // WARPGROUP}")

    def hold(self, warpgroup: Lanes, accumulators: set[Register], inputs: set[Register]) -> None:
        use = self.block.now, self.block.pc
        self.accumulators.setdefault(warpgroup.mask, {}).update(dict.fromkeys(accumulators, use))
        if inputs:
            self.inputs.setdefault(warpgroup.mask, {}).update(dict.fromkeys(inputs, use))
        self.block.register_watch = self.watch

    def wait(self, warpgroup: Lanes, pending: int) -> None:
        block, until = self.block, int(self.groups.complete_until(warpgroup, pending)[0])
        block.clocks.learn(warpgroup, self.agent(warpgroup), until)
        # A warp passes this instruction as one, which lets one lane release a stage that all of them have read.
        for warp in teams(warpgroup.mask, WARP):
            block.clocks.synchronise(lanes_of(warp), block.now)
        for held in (self.accumulators, self.inputs):
            if left := {register: use for register, use in held.pop(warpgroup.mask, {}).items() if use[0] > until}:
                held[warpgroup.mask] = left
        block.register_watch = self.watch if self.accumulators else None

    def watch(self, step: Step, lanes: Lanes) -> None:
        for mask, held in self.accumulators.items():
            if mask & lanes.mask and not (
                held.keys().isdisjoint(step.sources) and held.keys().isdisjoint(step.destinations)
            ):
                self.touch_accumulators(step, held, first_thread(mask & lanes.mask))
        for mask, held in self.inputs.items():
            if mask & lanes.mask and (touched := held.keys() & step.destinations):
                raise self.early_use(touched, held, first_thread(mask & lanes.mask))

    def touch_accumulators(self, step: Step, held: Held, thread: int) -> None:
        sources = held.keys() & step.sources
        if step.statement.opcode.startswith("mov.") and sources:
            # Compilers rename accumulators with moves that the assembler removes. The new name is held like the old.
            held.update(dict.fromkeys(step.destinations, max(held[register] for register in sources)))
        elif not step.statement.opcode.startswith("wgmma.mma_async"):
            raise self.early_use(sources or held.keys() & step.destinations, held, thread)
        elif sources:  # Products may chain through their accumulators, but not feed A.
            raise self.early_use(sources, held, thread)

    def early_use(self, registers: set[Register], held: Held, thread: int) -> Fault:
        register = min(registers, key=lambda register: register.name)
        message = f"{register.name} belongs to a wgmma that no wgmma.wait_group has covered"
        return Fault(Kind.USED_BEFORE_WAIT, message, thread, held[register][1])


def for_each_warpgroup(ins: Instruction, action: Callable[[TensorCores, Lanes], None]) -> Run:
    ins.needs_target(lambda target: target.has_wgmma)

    def run(block: Block, lanes: Lanes) -> None:
        for warpgroup in teams(lanes.mask, WARPGROUP):
            action(block.unit(TensorCores), lanes_of(warpgroup))

    return aligned(ins, run, WARPGROUP)


@instruction("wgmma.fence")
def fence(ins: Instruction) -> Run:
    def note(cores: TensorCores, warpgroup: Lanes) -> None:
        cores.fenced |= warpgroup.mask

    return for_each_warpgroup(ins, note)


@instruction("wgmma.commit_group")
def commit(ins: Instruction) -> Run:
    return for_each_warpgroup(ins, lambda cores, warpgroup: cores.groups.commit(warpgroup, cores.block.now))


@instruction("wgmma.wait_group")
def wait_group(ins: Instruction) -> Run:
    pending = ins.immediate(*PENDING_COUNTS)
    return for_each_warpgroup(ins, lambda cores, warpgroup: cores.wait(warpgroup, pending))


def shared_matrix(descriptor: ReadMatrix, rows: int, k_major: bool, type_: str, name: str) -> ReadMatrix:
    def read(block: Block, warpgroup: Lanes) -> np.ndarray:
        at = Descriptor.of_wgmma(uniform(descriptor(block, warpgroup), "a matrix descriptor", warpgroup))
        usage.note(block, f"{name} {at.mode(k_major)}")
        return Reader(block, warpgroup, block.unit(TensorCores).agent(warpgroup)).operand(at, rows, k_major, type_)

    return read


def register_matrix(rows: np.ndarray, type_: str) -> ReadMatrix:
    return lambda block, warpgroup: fragments.matrix_a(block.registers["b32"][rows, warpgroup.index], type_)


@instruction("wgmma.mma_async")
def multiply(ins: Instruction) -> Run:
    result, a_type, b_type = ins.choice("f32", "s32"), ins.choice(*INPUT_TYPES), ins.choice(*INPUT_TYPES)
    if not fragments.are_multipliable(result, a_type, b_type):
        raise ins.error("the interpreter does not know these types together")
    k, is_16_bit = K_BYTES // DTYPES[a_type].itemsize, width(a_type) == 16
    shapes = {f"m{M}n{n}k{k}": n for n in range(8, 257, 8)}
    if (shape := ins.option(*shapes)) is None:
        raise ins.error(f"needs a shape from .m{M}n8k{k} to .m{M}n256k{k}")
    n, saturates = shapes[shape], result == "s32" and ins.flag("satfinite")
    architecture = ARCHITECTURES[ins.needs_target(lambda target: target.has_wgmma).name]
    accumulator = architecture.tensor_core(element_name(a_type), element_name(b_type))
    d = ins.rows(n // 2, written=True)
    a_rows = ins.rows(4) if ins.operands and isinstance(ins.operands[0], Vector) else None
    inputs = set(ins.sources) if a_rows is not None else set()
    a_descriptor = ins.read("b64") if a_rows is None else None
    b_descriptor, adds = ins.read("b64"), ins.read("pred")
    a_sign, b_sign = (ins.immediate(1, -1) if result == "f32" else 1 for _ in range(2))
    if a_descriptor:
        read_a = shared_matrix(a_descriptor, M, not (is_16_bit and ins.immediate(0, 1)), a_type, "A")
    else:
        assert a_rows is not None
        read_a = register_matrix(a_rows, a_type)
    read_b = shared_matrix(b_descriptor, n, not (is_16_bit and ins.immediate(0, 1)), b_type, "B")

    def issue(cores: TensorCores, warpgroup: Lanes) -> None:
        block, registers = cores.block, cores.block.registers["b32"]
        if not cores.fenced & warpgroup.mask:
            raise Fault(Kind.MISSING_FENCE, "no wgmma.fence comes before the warpgroup's first wgmma", warpgroup.first)
        a, b = read_a(block, warpgroup), read_b(block, warpgroup)
        if a_sign != b_sign:
            a = negated(a, a_type)
        adding = uniform(adds(block, warpgroup), "scale-d", warpgroup)
        c = fragments.matrix_d(registers[d, warpgroup.index]) if adding else np.zeros((M, n), np.uint32)
        registers[d, warpgroup.index] = fragments.fragment_d(fragments.multiply(a, b, c, accumulator, saturates))
        cores.hold(warpgroup, ins.destinations, inputs)

    return for_each_warpgroup(ins, issue)
