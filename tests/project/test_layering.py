"""Data flows one way: a folder imports only those before it."""

import ast

import pytest

from tests.paths import ROOT

ORDER = ["core", "nnapi", "formats", "capture", "replay", "devices", "analysis", "report", "api", "converters", "cli"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1, f"{path} climbs out of its folder"
            yield from (f"{node.module}.{alias.name}" for alias in node.names if not node.level)


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    files = list((ROOT / folder if folder == "converters" else ROOT / "nndump" / folder).rglob("*.py"))
    # Converters are found through their entry points, and never imported.
    allowed = {*ORDER[: ORDER.index(folder) + 1], "__version__"} - {"converters"}
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in imported(path)
        if name.startswith("nndump.") and name.split(".")[1] not in allowed
    ]
    assert files
    assert wrong == []


def test_every_folder_has_a_place_in_the_order():
    assert {path.parent.name for path in (ROOT / "nndump").glob("*/__init__.py")} == set(ORDER) - {"converters"}
