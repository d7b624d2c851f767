"""Generic code knows the families only through their list, and no imports form a cycle."""

import ast
import graphlib
import re

from support import ROOT

from glufuse.families import FAMILIES

PACKAGE = ROOT / "passes/glufuse"
PATHS = {
    ".".join(("glufuse", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE.rglob("*.py")
}
GENERIC = sorted(name for name in PATHS if not name.startswith("glufuse.families"))


def nodes_of(module):
    return list(ast.walk(ast.parse(PATHS[module].read_text())))


def imports_of(module):
    """Also those inside functions, and those that only a type checker reads."""
    found = set()
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in PATHS else node.module)
    return found & PATHS.keys()


IMPORTS = {module: imports_of(module) for module in PATHS}


def part_of(module):
    """A top-level module or package, or one family."""
    return ".".join(module.split(".")[: 3 if module.startswith("glufuse.families.") else 2])


def test_no_modules_import_each_other():
    assert sum(map(len, IMPORTS.values())) > len(PATHS)
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_no_packages_import_each_other():
    parts = {part_of(module): set() for module in PATHS}
    for module, imported in IMPORTS.items():
        parts[part_of(module)] |= set(map(part_of, imported)) - {part_of(module)}
    graphlib.TopologicalSorter(parts).prepare()


def test_generic_code_imports_no_family():
    for module in GENERIC:
        assert not [name for name in IMPORTS[module] if name.startswith("glufuse.families.")]


def test_only_the_list_imports_what_is_legacy():
    for module, imported in IMPORTS.items():
        if "glufuse.families.legacy" in map(part_of, imported):
            assert part_of(module) in ("glufuse.families", "glufuse.families.legacy")


def test_every_family_is_in_the_list():
    folders = {part_of(module) for module in PATHS if module.startswith("glufuse.families.")}
    assert {part_of(type(family).__module__) for family in FAMILIES} == folders


def test_generic_code_names_no_kind_and_no_op_of_ours():
    # These are also ops of ONNX or of ONNX Runtime, whose shapes and types generic code knows.
    standard = {
        "Attention",
        "Conv",
        "GroupQueryAttention",
        "LinearAttention",
        "MoE",
        "SwiGLU",
        "Swish",
    }
    names = {*FAMILIES.kinds, *FAMILIES.ops} - standard
    for module in GENERIC:
        strings = {node.value for node in nodes_of(module) if isinstance(node, ast.Constant)}
        assert not names & strings, module


def test_generic_code_parses_no_op_name():
    parsing = re.compile(r"op_type\.(?:startswith|endswith|remove)|\" in \w+\.op_type")
    for module in GENERIC:
        assert not parsing.search(PATHS[module].read_text()), module
