"""Kernels as a user writes them: compiled, then interpreted. Also the errors that such a user meets."""

from typing import NamedTuple

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs the extra cu12 or cu13")

import ptx
from ptx.device import Pointer, Stride
from ptx.instructions.arithmetic import add, fma, subtract
from ptx.instructions.memory import load_4_floats, store_4_floats_if, store_float_if, store_int_if
from ptx.instructions.threads import thread_index
from ptx.language import arrangement, b32, bits_of, device_function, each, f32, fold, instruction, pred, select
from ptx.runtime.compiler import compile_kernel


def run(function, *arguments, threads=1):
    ptx.interpret(compile_kernel(function, threads=threads).ptx, arguments, block=(threads, 1, 1))


class Vector(NamedTuple):
    address: Pointer
    stride: Stride

    @device_function
    def put(self, index, value):
        store_float_if(self.address + index * self.stride, value, True)


def test_named_tuples_travel_field_by_field_and_have_methods():
    def kernel(first: int, target: Vector, value: float):
        target.put(first + thread_index(), value)

    out = np.zeros((4, 2), np.float32)
    run(kernel, 1, out, out.strides[0], 0.5, threads=2)
    assert out.tolist() == [[0, 0], [0.5, 0], [0.5, 0], [0, 0]]


def test_each_fold_and_arrangement_keep_their_order():
    reverse = arrangement([3, 2, 1, 0])

    def kernel(address: Pointer):
        values = load_4_floats(address)
        store_4_floats_if(address, each(fma, values, 10.0, reverse(values)), True)
        store_float_if(address + 16, fold(subtract, values[0], values), True)

    data = np.array([1, 2, 3, 4, 0], np.float32)
    run(kernel, data)
    assert data.tolist() == [14, 23, 32, 41, -9]


def test_predicates_go_into_and_out_of_instructions():
    less_and = instruction("setp.lt.and.s32 $0, $1, $2, $3;", pred, b32, b32, pred)

    def kernel(out: Pointer):
        thread = thread_index()
        store_int_if(out + 4 * thread, select(less_and(thread, 3, thread != 1), bits_of(1.0), 7), True)

    out = np.zeros(4, np.int32)
    run(kernel, out, threads=4)
    assert out.tolist() == [0x3F800000, 7, 0x3F800000, 7]


_UNKNOWN = instruction("frobnicate.f32 $0;", f32)


def too_few_arguments(out: Pointer):
    store_int_if(out, 1)


def a_keyword(out: Pointer):
    store_int_if(out, 1, condition=True)


def an_unknown_instruction(out: Pointer):
    store_float_if(out, _UNKNOWN(), True)


def a_result(out: Pointer):
    return 1


def no_annotation(out):
    pass


def an_array(out: np.ndarray):
    pass


def too_few_registers(out: Pointer):
    store_4_floats_if(out, (1.0, 2.0), True)


def uneven_tuples(out: Pointer):
    store_4_floats_if(out, each(add, load_4_floats(out), (1.0, 2.0)), True)


def a_deleted_variable(out: Pointer):
    value = thread_index()
    if value:
        del value
    store_int_if(out, value, True)


MISTAKES = {
    no_annotation: (TypeError, "out of no_annotation is annotated with nothing"),
    an_array: (TypeError, "ndarray.*it must be int, float, Pointer"),
    too_few_registers: (TypeError, "takes .*float32 x 4"),
    uneven_tuples: (TypeError, r"the lengths are \[2, 4\]"),
    too_few_arguments: (TypeError, r"st\.global\.b32.* takes 3 arguments, not 2"),
    a_keyword: (TypeError, "takes no keyword arguments"),
    an_unknown_instruction: (ValueError, "does not assemble for sm_90.*frobnicate"),
    a_result: (TypeError, "void return type"),
    a_deleted_variable: (Exception, "del value"),
}


@pytest.mark.parametrize("kernel", MISTAKES)
def test_a_mistake_in_a_kernel_is_named(kernel):
    error, message = MISTAKES[kernel]
    with pytest.raises(error, match=message):
        compile_kernel(kernel, threads=32)


@pytest.mark.parametrize("operation", [add, Vector.put])
def test_an_operation_cannot_be_called_on_the_host(operation):
    with pytest.raises(TypeError, match="can only be called in a kernel"):
        operation(1.0, 2.0)


def test_a_function_inside_a_kernel_is_inlined():
    def kernel(out: Pointer):
        def twice(value):
            return 2 * value

        store_int_if(out, twice(thread_index() + 4), True)

    out = np.zeros(1, np.int32)
    run(kernel, out)
    assert out.tolist() == [8]
