"""Imports run one way, even those inside functions and those for type checkers alone."""

import ast
import graphlib

from tests.processes import ROOT

SHARED = [
    "_runtime",
    "_compiler",
    "distributions",
    "_fitting",
    "_reparameterised",
    "_latent",
    "_statespace",
]  # in the order of imports
FAMILIES = ["normal", "mixture", "hmm", "gp", "smc", "kalman", "infer"]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gpustats").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


IMPORTS = {module: {*imports_of(module)} for module in SOURCES}


def folder_of(module):
    return f"{module}.".split(".")[1]


def test_a_folder_imports_only_those_below_it():
    allowed = {name: SHARED[: i + 1] for i, name in enumerate(SHARED)}
    allowed |= {name: [*SHARED, name] for name in FAMILIES}
    allowed["plot"] = [*SHARED, *FAMILIES, "plot", ""]
    folders = {path.name for path in (ROOT / "gpustats").iterdir() if any(path.glob("*.py"))}
    assert folders == {*allowed}
    for module, used in IMPORTS.items():
        if folder_of(module) in allowed:
            assert {*map(folder_of, used & {*SOURCES})} <= {*allowed[folder_of(module)]}, module


def test_no_imports_run_in_a_circle():
    order = graphlib.TopologicalSorter(IMPORTS).static_order()  # It raises CycleError.
    assert {*SOURCES} <= {*order}


def test_only_the_gpu_back_ends_import_cupy():
    users = [
        m for m, used in IMPORTS.items() if {"cupy", "cupyx"} & {u.split(".")[0] for u in used}
    ]
    assert users and all("._cuda" in module for module in users)


def test_nothing_below_an_estimator_knows_of_it():
    for module, used in IMPORTS.items():
        if ".estimator" not in module and module.count(".") > 1:
            assert not [name for name in used if "estimator" in name or "sklearn" in name], module


def test_only_the_executor_uploads_ahead():
    users = [module for module, path in SOURCES.items() if "transfers.ahead" in path.read_text()]
    assert users == ["gpustats._runtime.executor"]
