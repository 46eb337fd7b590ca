"""Which folder may import which. The table is the one in docs/architecture.md."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusion as fx

ROOT = Path(__file__).parent.parent
COMPILERS = {"numba": "cpu_kernels", "llvmlite": "cpu_kernels", "pyopencl": "gpu_kernels"}
HEAVY = {*COMPILERS, "scipy", "matplotlib", "safetensors", "ml_dtypes", "onnx"}
PUBLIC = "*"


def read_sources():
    """The text of each module, by the name that it is imported by."""
    sources = {}
    for folder in ("fusion", "quant", "cpu_kernels", "gpu_kernels"):
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            sources[name if folder == "fusion" else f"fusion.{name}"] = path.read_text(encoding="utf-8")
    return sources


def read_table():
    """For each layer, from the top, those that it may import."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(?:fusion/)?([\w*]+)(?:/|\.py)` \|.*\|(.*)\|$", text, re.MULTILINE)
    return {layer: set(re.findall(r"`(\w+)`", allowed)) for layer, allowed in rows}


def imported(tree, modules):
    """The modules that are imported anywhere in the tree."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def imports_of(sources):
    return {name: set(imported(ast.parse(text), sources)) for name, text in sources.items()}


def circle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


SOURCES, TABLE = read_sources(), read_table()
IMPORTS = imports_of(SOURCES)


def layer_of(module):
    part = [*module.split("."), PUBLIC][1]
    return part if part in TABLE else PUBLIC


def test_no_modules_import_each_other_in_a_circle():
    assert circle_in(IMPORTS) is None


@pytest.mark.parametrize(
    "closing",
    [
        "import p.a",
        "import p.a as first",
        "from p import a",
        "from p.a import thing",
        "def f():\n    from p.a import thing",
        "class C:\n    def f(self):\n        import p.a",
        "if TYPE_CHECKING:\n    from p.a import Thing",
        "try:\n    import p.a\nexcept ImportError:\n    pass",
    ],
)
def test_a_circle_is_found_however_it_is_closed(closing):
    chain = {"p": "import p.a", "p.a": "from p import b, c", "p.b": "from p.c import thing", "p.c": "import os"}
    assert circle_in(imports_of(chain)) is None
    assert circle_in(imports_of(chain | {"p.c": closing})) >= {"p.a", "p.c"}


def test_the_table_has_every_folder_and_points_only_downward():
    assert {name.split(".")[1] for name in SOURCES if name.count(".") > 1} <= TABLE.keys()
    for position, allowed in enumerate(TABLE.values()):
        assert allowed <= set(list(TABLE)[position + 1 :])


@pytest.mark.parametrize("layer", TABLE)
def test_a_layer_imports_only_what_the_table_allows(layer):
    pairs = [(name, other) for name in SOURCES if layer_of(name) == layer for other in IMPORTS[name] & SOURCES.keys()]
    assert pairs
    assert [pair for pair in pairs if layer_of(pair[1]) not in {layer, *TABLE[layer]}] == []


def test_each_compiler_stays_in_its_back_end():
    pairs = [(name, other.split(".")[0]) for name in SOURCES for other in IMPORTS[name]]
    assert [(name, other) for name, other in pairs if other in COMPILERS and COMPILERS[other] != layer_of(name)] == []


def test_imports_inside_functions_only_keep_heavy_libraries_from_loading():
    def is_heavy(module):
        loads_heavy = module == "fusion.onnx._loading"
        return loads_heavy or module.split(".")[0] in HEAVY or (module in SOURCES and layer_of(module) == "cpu_kernels")

    for name, text in SOURCES.items():
        functions = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
        assert [module for each in functions for module in imported(each, SOURCES) if not is_heavy(module)] == [], name


@pytest.mark.parametrize(("kind", "module"), [(fx.Array, "fusion._array.array"), (fx.QArray, "fusion._array.qarray")])
def test_editors_see_the_methods_that_higher_layers_give(kind, module):
    (written,) = (node for node in ast.parse(SOURCES[module]).body if getattr(node, "name", "") == kind.__name__)
    (block,) = (node for node in written.body if isinstance(node, ast.If))

    def defined(statements):
        targets = [x for each in statements for x in getattr(each, "targets", [getattr(each, "target", None)]) if x]
        functions = {each.name for each in statements if isinstance(each, ast.FunctionDef)}
        return functions | {node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)}

    assert defined(block.body) <= vars(kind).keys()
    methods = {name for name, member in vars(kind).items() if callable(member) or isinstance(member, property)}
    of_every_object = {*vars(object), "__annotate_func__"}
    assert methods - of_every_object <= defined(written.body) | defined(block.body)


def test_importing_loads_no_compiler_and_numpy_data_does_not_touch_opencl():
    program = """
import sys, threading, numpy, fusion
assert not {"numba", "llvmlite", "pyopencl", "scipy"} & set(sys.modules)
assert threading.active_count() == 1 and fusion.stats().compiles == 0
assert fusion.add(numpy.ones(3), 1).sum() == 6
assert "pyopencl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
