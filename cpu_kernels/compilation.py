"""One module on its way through Numba's code generator. This is the only file that imports Numba.

The generator is handed a module directly, which skips type inference and wrappers.
"""

import contextlib
import ctypes
import weakref
from collections import defaultdict
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock

from fusion.core.first_use import once
from fusion.cpu_kernels.target import Target

# A new one spends 2 ms on the tables of its target, a fifth of the time of a small kernel.
_idle_generators: defaultdict[Target, list["_Generator"]] = defaultdict(list)


class Compilation:
    """Making it optimises the module. Then any thread may take its code, once, while others take theirs."""

    def __init__(self, module: ir.Module, target: Target, prefix: str, is_scalar: bool) -> None:
        # The collector would dispose of these in any order, and a module must not outlive its context.
        owned = contextlib.ExitStack()
        self.close = weakref.finalize(self, owned.close)
        self.close.atexit = False
        with global_compiler_lock:
            idle = _idle_generators[target]
            generator = idle.pop() if idle else _Generator(target)
            owned.callback(idle.append, generator)
            module.data_layout = generator._data_layout
            context = owned.enter_context(llvm.create_context())
            parsed = owned.enter_context(llvm.parse_assembly(_text(module, target), context))
            parsed.verify()
            for function in module.functions:
                if not function.is_declaration and not function.linkage:
                    parsed.get_function(function.name).name = prefix + function.name
            self._library = generator.create_library("fusion", module=parsed, is_scalar=is_scalar)
            self._library.finalize()

    def object_code(self) -> bytes:
        """Two thirds of a compile, for which the interpreter's lock is released."""
        code: bytes = self._library.emit_native_object()
        return code

    def assembly(self) -> str:
        text: str = self._library.get_asm_str()
        return text


class _Library(codegen.AOTCodeLibrary):  # type: ignore[misc]
    def __init__(self, generator: Any, name: str, module: Any, is_scalar: bool) -> None:
        super().__init__(generator, name)
        self._final_module, self._is_scalar = module, is_scalar

    def _optimize_final_module(self) -> None:
        # The loops arrive vectorised and unrolled, and Numba has no public way to skip its two full pipelines. On
        # Zen 4 they took the first call of a softmax from 77 to 165 ms, and that of a matmul from 0.18 to 1.2 s,
        # for kernels of the same speed.
        options = llvm.create_pipeline_tuning_options(speed_level=2 + self._is_scalar)
        with (
            llvm.create_pass_builder(self._codegen._tm, options) as builder,
            builder.getModulePassManager() if self._is_scalar else _tidying() as passes,
        ):
            passes.run(self._final_module, builder)


class _Generator(codegen.AOTCPUCodegen):  # type: ignore[misc]
    _library_class = _Library

    def __init__(self, target: Target) -> None:
        self._tm = _Machine.of(target)
        super().__init__("fusion")

    def _init(self, module: Any) -> None:
        self._data_layout = str(self._tm.target_data)


class _Machine(llvm.TargetMachine):  # type: ignore[misc]
    """llvmlite lets one thread at a time into LLVM, since by default all share a context. This emits outside its lock.

    LLVM allows that for a module with a context and a target machine of its own.
    """

    @staticmethod
    def of(target: Target) -> "_Machine":
        machine: _Machine = _llvm_target(target.triple).create_target_machine(
            cpu=target.cpu,
            features=target.feature_string,
            opt=2,
            reloc="static" if target.is_x86 else "default",
            codemodel="jitdefault",
            jit=True,
        )
        machine.__class__ = _Machine
        return machine

    def _emit_to_memory(self, module: Any, use_object: bool = False) -> bytes:
        error = ctypes.c_char_p()
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(self, module, use_object, ctypes.byref(error))
        if not buffer:
            raise RuntimeError((error.value or b"").decode())
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart._cfn(buffer), ffi.lib.LLVMPY_GetBufferSize._cfn(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer._cfn(buffer)
        return code


@once
def _llvm_target(triple: str) -> Any:
    codegen.initialize_llvm()
    if triple != llvm.get_process_triple():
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
