# mypy: disable-error-code="no-untyped-call, untyped-decorator, attr-defined"
"""Compiling a loop with numba, to an object file that runs without it.

Only this module imports numba. The object file has one function, which takes the address of the
packed arguments and returns a float64.
"""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, register_jitable, type_callable

from ray_reshard.kernels import loops
from ray_reshard.kernels.loops import LANES, Loop, Matrix

_OPTIONS = {"error_model": "numpy", "forceinline": True, "no_cfunc_wrapper": True}
_WORD = ir.IntType(64)
# What an object file may call. Anything else would end the process when it is loaded.
_LIBRARY_CALLS = ("llvm.", "memcpy", "memmove", "memset")


def object_file(loop: Loop, kinds: str, name: str, machine: llvm.TargetMachine) -> bytes:
    """Compile a loop for arguments of these kinds, as a function of this name."""
    while loops.HELPERS:
        register_jitable(**_OPTIONS)(loops.HELPERS.pop())
    register_jitable(**_OPTIONS)(loop)
    unpack = _unpacker(kinds)

    def entry(words: Any) -> Any:
        return loop(*unpack(words))

    signature = types.float64(types.CPointer(types.int64))
    # Users set this to debug their own code, but our loops cannot run uncompiled.
    was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        made = numba.cfunc(signature, error_model="numpy", forceinline=True)(entry)
    finally:
        numba.config.DISABLE_JIT = was_disabled
    module = llvm.parse_assembly(made.inspect_llvm())
    module.link_in(llvm.parse_assembly(_exported(name, made.native_name.removeprefix("cfunc."))))
    for value in (*module.functions, *module.global_variables):
        if value.name != name and not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    for function in module.functions:
        if function.is_declaration and not function.name.startswith(_LIBRARY_CALLS):
            raise TypeError(f"{loop.__qualname__} needs numba to run: it calls {function.name}.")
    return bytes(machine.emit_object(module))


def _exported(name: str, entry: str) -> str:
    """Return the code of a C function that calls one of numba's.

    numba's own wrapper would report exceptions, for which it needs numba and the interpreter.
    """
    module, words, double = ir.Module(), _WORD.as_pointer(), ir.DoubleType()
    convention = ir.FunctionType(ir.IntType(32), [double.as_pointer(), words, words])
    exported = ir.Function(module, ir.FunctionType(double, [words]), name)
    builder = ir.IRBuilder(exported.append_basic_block())
    result, exception = builder.alloca(double), builder.alloca(_WORD)
    builder.call(ir.Function(module, convention, entry), [result, exception, *exported.args])
    builder.ret(builder.load(result))
    module.triple = ""
    return str(module)


def _operation(function: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    """Register the decorated function as what emits an operation's instructions.

    `result` gives the type of its result from those of its arguments.
    """
    type_callable(function)(lambda context: result)
    register: Callable[..., Any] = lower_builtin(function, types.VarArg(types.Any))
    return register


def _unpacker(kinds: str) -> Callable[..., Any]:
    """Return an operation that undoes the packing of arguments in loops.py."""
    wanted = types.Tuple([_type_of(kind) for kind in kinds])

    @numba.extending.intrinsic
    def unpack(typing: Any, words: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            # Every field has 64 bits, so the words already lie as the tuple does.
            layout = context.get_value_type(wanted)
            return builder.load(builder.bitcast(arguments[0], layout.as_pointer()), align=1)

        return wanted(words), emit

    return unpack


def _type_of(kind: str) -> Any:
    if kind in "#.":
        return types.int64 if kind == "#" else types.float64
    pointer = types.CPointer(numba.from_dtype(np.dtype(kind)))
    return types.NamedTuple([pointer, types.int64, types.int64, types.int64], Matrix)


def _moved(builder: Any, pointer: Any, nbytes: Any) -> Any:
    start = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(start, [nbytes]), pointer.type)


@_operation(loops.row, lambda matrix, index: matrix[0])
def _row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    matrix, index = arguments
    data, pitch = builder.extract_value(matrix, 0), builder.extract_value(matrix, 3)
    return _moved(builder, data, builder.mul(index, pitch))


@_operation(loops.advanced, lambda pointer, elements: pointer)
def _advanced(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])


@_operation(loops.viewed, lambda pointer, kind: types.CPointer(kind.instance_type))
def _viewed(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@_operation(loops.bits_of, lambda value: types.Integer.from_bitwidth(value.bitwidth, False))
def _bits_of(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], ir.IntType(signature.args[0].bitwidth))


@_operation(loops.float_of, lambda bits: types.float32)
def _float_of(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    bits = context.cast(builder, arguments[0], signature.args[0], types.uint32)
    return builder.bitcast(bits, ir.FloatType())


@_operation(loops.add_square, lambda total, term: total if total == term else None)
def _add_square(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (total, term), flags = arguments, ["reassoc", "contract"]
    return builder.fadd(total, builder.fmul(term, term, flags=["contract"]), flags=flags)


def _lanes_at(builder: Any, pointer: Any, element: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(element, LANES).as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), places)
    return builder.shuffle_vector(first, second, order)


@_operation(loops.fill_lanes, lambda pointer, value: types.none)
def _fill_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer, value = arguments
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    first = builder.insert_element(empty, value, _WORD(0))
    lanes = _shuffled(builder, first, empty, [0] * LANES)
    builder.store(lanes, _lanes_at(builder, pointer, value.type), align=1)
    return context.get_dummy_value()


@_operation(loops.transpose_square, lambda source, source_pitch, target, target_pitch: types.none)
def _transpose_square(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Interleaving the first half of the rows with the second, four times over, transposes."""
    source, source_pitch, target, target_pitch = arguments
    element, half = context.get_data_type(signature.args[0].dtype), LANES // 2

    def row_at(start: Any, pitch: Any, index: int) -> Any:
        return _lanes_at(builder, _moved(builder, start, builder.mul(pitch, _WORD(index))), element)

    rows = [builder.load(row_at(source, source_pitch, n), align=1) for n in range(LANES)]
    for _ in range(half.bit_length()):
        rows = [
            _shuffled(builder, *pair, [start + n // 2 + n % 2 * LANES for n in range(LANES)])
            for pair in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    for n, lanes in enumerate(rows):
        builder.store(lanes, row_at(target, target_pitch, n), align=1)
    return context.get_dummy_value()
