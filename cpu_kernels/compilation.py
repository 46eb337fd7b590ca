"""One module on its way through LLVM, by llvmlite, which is Numba's binding of it.

The rest of Numba is not imported: that takes longer than compiling three kernels, and its two full pipelines took a
softmax from 77 to 165 ms and a matmul from 0.18 to 1.2 s, for kernels of the same speed.
"""

import contextlib
import ctypes
import weakref
from typing import Any, Self

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi

from fusion.core.first_use import once
from fusion.cpu_kernels.target import Target

# llvmlite lets one thread at a time into LLVM, since by default all share a context. Nine tenths of a compile are these
# two calls, so they go around its lock. LLVM allows that for a module with a context and a target machine of its own.
_run_passes = ffi.lib.LLVMPY_RunNewModulePassManager._cfn
_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn


class Compilation:
    """Any thread may `run` it, beside others. That step is long, and needs the interpreter's lock only for moments."""

    def __init__(self, module: ir.Module, target: Target, prefix: str, is_scalar: bool, as_text: bool = False) -> None:
        # The collector would dispose of these in any order, and a module must not outlive its context.
        owned = contextlib.ExitStack()
        self._dispose = weakref.finalize(self, owned.close)
        self._dispose.atexit = False
        self._machine = owned.enter_context(_machine(target))
        module.data_layout = str(self._machine.target_data)
        context = owned.enter_context(llvm.create_context())
        self._module = owned.enter_context(llvm.parse_assembly(_text(module, target), context))
        self._module.verify()
        for function in module.functions:
            if not function.is_declaration and not function.linkage:
                self._module.get_function(function.name).name = prefix + function.name
        options = llvm.create_pipeline_tuning_options(speed_level=2 + is_scalar)
        self._builder = owned.enter_context(llvm.create_pass_builder(self._machine, options))
        self._passes = owned.enter_context(self._builder.getModulePassManager() if is_scalar else _tidying())
        self._as_text, self._error, self._buffer = as_text, owned.enter_context(ffi.OutputString()), None

    def run(self) -> Self:
        _run_passes(self._passes, self._module, self._builder)
        self._buffer = _emit(self._machine, self._module, not self._as_text, self._error)
        return self

    def result(self) -> bytes:
        """The object code or the assembly. It can be taken once, after `run`."""
        if not self._buffer:
            raise RuntimeError(str(self._error))
        start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
        result = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        self._dispose()
        return result


def _machine(target: Target) -> Any:
    return _llvm_target(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.feature_string,
        opt=2,
        reloc="static" if target.is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


@once
def _llvm_target(triple: str) -> Any:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _text(module: ir.Module, target: Target) -> str:
    module.triple = target.triple
    for function in module.functions:
        if not function.is_declaration:
            function.attributes.add("nounwind")
            if target.has("avx512f"):
                # LLVM splits vectors into 256-bit halves on Intel otherwise. llvmlite's `add` refuses these names.
                set.update(function.attributes, ('"prefer-vector-width"="512"', '"min-legal-vector-width"="512"'))
    return str(module)


def _tidying() -> Any:
    """All the passes that loops need if they arrive vectorised and unrolled."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes
