"""From an llvmlite module to object code, and from object code to function addresses.

Numba's code generator does the compiling, and this is the only file that touches it. It is handed a module directly,
which skips type inference and wrappers. Loading needs llvmlite alone, so a warm cache never imports Numba.

All of it runs under the lock that a fork waits for, or the child would inherit LLVM's state half changed.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from fusion.core import cache, first_use
from fusion.core.counters import counters
from fusion.core.interrupts import uninterrupted
from fusion.cpu_kernels.target import Target, host_target

_loaded: dict[str, tuple[int, ...]] = {}


def load(
    key: str, build: Callable[[], ir.Module], names: Sequence[str], *, counted: bool = True, is_scalar: bool = False
) -> tuple[int, ...]:
    """The addresses of the functions `names` in the module that `build` makes: from memory, from disk, or compiled.

    `key` must tell apart all that `build` depends on, other than the target and the source of this package.
    Code that `is_scalar` needs all of LLVM's passes.
    """
    # Ctrl-C would be swallowed by llvmlite's finalizers, or leave Numba half imported.
    with first_use.lock, uninterrupted():
        if key not in _loaded:
            disk_key = f"{_environment()} {key}"
            prefix = f"fusion_{hashlib.sha256(disk_key.encode()).hexdigest()[:24]}_"
            object_code = cache.load(disk_key)
            if object_code is None:
                object_code = compile_module(build(), host_target(), prefix, is_scalar)
                cache.store(disk_key, object_code)
                counters.compiles += counted
            else:
                counters.cache_loads += counted
            _loaded[key] = link(object_code, [prefix + name for name in names])
        return _loaded[key]


def compile_module(module: ir.Module, target: Target, prefix: str = "", is_scalar: bool = False) -> bytes:
    """Object code for `target`, with `prefix` before the name of each function that it exports."""
    with first_use.lock:
        object_code: bytes = _library(module, target, prefix, is_scalar).emit_native_object()
        return object_code


def assembly(module: ir.Module, target: Target, is_scalar: bool = False) -> str:
    """The machine code that `compile_module` gives, as text."""
    with first_use.lock:
        text: str = _library(module, target, "", is_scalar).get_asm_str()
        return text


def link(object_code: bytes, names: Sequence[str]) -> tuple[int, ...]:
    """Load object code into this process for good. Every name that it exports must be new to the process."""
    with first_use.lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return tuple(engine.get_function_address(name) for name in names)


def provide(symbols: Mapping[str, int]) -> None:
    """Let code that is loaded later call these addresses. The C and maths libraries are found without this."""
    with first_use.lock:
        for name, address in symbols.items():
            llvm.add_symbol(name, address)


def provide_python(names: Sequence[str]) -> None:
    """Likewise, these functions of the interpreter."""
    provide({name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names})


@functools.cache
def _environment() -> str:
    target = host_target()
    versions = f"{llvmlite.__version__} {llvm.llvm_version_info} {cache.source_fingerprint(__file__)}"
    return f"cpu {target.triple} {target.cpu} {target.feature_string} {versions}"


@first_use.once
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Idle workers run its code, and dying arrays call it, until the very end of the process.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _library(module: ir.Module, target: Target, prefix: str, is_scalar: bool) -> Any:
    from numba.core.compiler_lock import global_compiler_lock

    module.triple = target.triple
    for function in module.functions:
        if not function.is_declaration:
            function.attributes.add("nounwind")
            if target.has("avx512f"):
                # LLVM splits vectors into 256-bit halves on Intel otherwise. llvmlite's `add` refuses these names.
                set.update(function.attributes, ('"prefer-vector-width"="512"', '"min-legal-vector-width"="512"'))
    with global_compiler_lock:
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        for function in parsed.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.name = prefix + function.name
        library = _codegen(target).create_library("fusion")
        library.is_scalar = is_scalar
        library.add_llvm_module(parsed)
        library.finalize()
    return library


@first_use.once
def _codegen(target: Target) -> Any:
    from numba.core import codegen

    class Library(codegen.AOTCodeLibrary):  # type: ignore[misc]
        is_scalar = False

        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._codegen._data_layout

        def _optimize_final_module(self) -> None:
            # The loops arrive vectorised and unrolled, and Numba has no public way to skip its two full pipelines. On
            # Zen 4 they took the first call of a softmax from 77 to 165 ms, and that of a matmul from 0.18 to 1.2 s,
            # for kernels of the same speed.
            builder = llvm.create_pass_builder(
                self._codegen._tm, llvm.create_pipeline_tuning_options(speed_level=2 + self.is_scalar)
            )
            if self.is_scalar:
                builder.getModulePassManager().run(self._final_module, builder)
                return
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(self._final_module, builder)

    class Codegen(codegen.AOTCPUCodegen):  # type: ignore[misc]
        _library_class = Library

        def _init(self, module: Any) -> None:
            if target.triple != llvm.get_process_triple():
                llvm.initialize_all_targets()
                llvm.initialize_all_asmprinters()
            self._tm = llvm.Target.from_triple(target.triple).create_target_machine(
                cpu=target.cpu,
                features=target.feature_string,
                opt=2,
                reloc="static" if target.is_x86 else "default",
                codemodel="jitdefault",
                jit=True,
            )
            self._data_layout = str(self._tm.target_data)

        def _create_empty_module(self, name: str) -> ir.Module:
            module = super()._create_empty_module(name)
            module.triple = target.triple
            return module

    return Codegen("fusion")
