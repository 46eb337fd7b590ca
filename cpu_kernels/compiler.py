"""From llvmlite modules to object code, through the disk cache, and from object code to function addresses.

Loading needs llvmlite alone, so a warm cache never imports Numba. All of it runs under the lock that a fork waits for,
or the child would inherit LLVM's state half changed.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from fusion.core import cache, first_use
from fusion.core.collecting import make_old, uncollected
from fusion.core.counters import counters
from fusion.core.interrupts import uninterrupted
from fusion.core.side_by_side import side_by_side
from fusion.cpu_kernels.pool import get_num_threads
from fusion.cpu_kernels.target import Target, host_target

if TYPE_CHECKING:
    from fusion.cpu_kernels.compilation import Compilation

_objects: dict[str, bytes] = {}  # until they are linked
_loaded: dict[str, tuple[int, ...]] = {}


class Unit(NamedTuple):
    """The module that `build` makes, and the `names` of the functions that are wanted from it.

    `key` must tell apart all that `build` depends on, other than the target and the source of this package.
    Code that `is_scalar` needs all of LLVM's passes.
    """

    key: str
    build: Callable[[], ir.Module]
    names: Sequence[str]
    counted: bool = True
    is_scalar: bool = False


_Emitted = tuple[Unit, "Compilation", bytes]


def load(unit: Unit) -> tuple[int, ...]:
    """The addresses of its functions: from memory, from disk, or compiled."""
    with first_use.lock, uninterrupted():
        if unit.key not in _loaded:
            prepare([unit])
            _loaded[unit.key] = link(_objects.pop(unit.key), [_prefix(unit) + name for name in unit.names])
        return _loaded[unit.key]


def prepare(units: Iterable[Unit]) -> None:
    """Have the object code of all ready for `load`. Those that the disk lacks are compiled side by side."""
    with first_use.lock:
        wanted = {unit.key: unit for unit in units if unit.key not in _loaded and unit.key not in _objects}
        missing = [unit for unit in wanted.values() if not _from_disk(unit)]
        while missing:
            # Ctrl-C would be swallowed by llvmlite's finalizers. It waits only for the modules that were begun.
            with uninterrupted() as interrupts:
                # On another thread, a finalizer might wait for the lock that this one holds.
                uncollected(_compile, missing, interrupts)
            missing = [unit for unit in missing if unit.key not in _objects and unit.key not in _loaded]


def compile_module(module: ir.Module, target: Target, prefix: str = "", is_scalar: bool = False) -> bytes:
    """Object code for `target`, with `prefix` before the name of each function that it exports."""
    with first_use.lock, closing(_compilation()(module, target, prefix, is_scalar)) as compilation:
        return compilation.object_code()


def assembly(module: ir.Module, target: Target, is_scalar: bool = False) -> str:
    """The machine code that `compile_module` gives, as text."""
    with first_use.lock, closing(_compilation()(module, target, "", is_scalar)) as compilation:
        return compilation.assembly()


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
    provide_from(ctypes.pythonapi, names)


def provide_from(library: ctypes.CDLL, names: Iterable[str]) -> None:
    provide({name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names})


def _from_disk(unit: Unit) -> bool:
    if (object_code := cache.load(_disk_key(unit))) is None:
        return False
    _objects[unit.key] = object_code
    counters.cache_loads += unit.counted
    return True


def _compile(units: Sequence[Unit], interrupts: Sequence[object]) -> None:
    def begun() -> Iterator[Callable[[], _Emitted]]:
        for unit in units:
            if not interrupts:
                compilation = _compilation()(unit.build(), host_target(), _prefix(unit), unit.is_scalar)
                yield functools.partial(emit, unit, compilation)

    def emit(unit: Unit, compilation: "Compilation") -> _Emitted:
        return unit, compilation, compilation.object_code()

    def keep(emitted: _Emitted) -> None:
        unit, compilation, object_code = emitted
        compilation.close()
        _objects[unit.key] = object_code
        cache.store(_disk_key(unit), object_code)
        counters.compiles += unit.counted

    side_by_side(begun(), keep, min(len(units), get_num_threads()))


@first_use.once
def _compilation() -> type["Compilation"]:
    from fusion.cpu_kernels.compilation import Compilation

    make_old()
    return Compilation


def _disk_key(unit: Unit) -> str:
    return f"{_environment()} {unit.key}"


def _prefix(unit: Unit) -> str:
    return f"fusion_{hashlib.sha256(_disk_key(unit).encode()).hexdigest()[:24]}_"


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
