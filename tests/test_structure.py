"""The layout, the API reference and the help texts."""

import ast
import importlib.util
import inspect
import operator
import re

import pytest
from helpers import ROOT

import wlu_mmdet
from wlu_mmdet.cli.arguments import build_parser

LAYERS = "core postprocess datasets models engine report apis experiments cli".split()  # noqa: SIM905
API = (ROOT / "docs" / "api.md").read_text()


def imports_of(layer):
    for file in (ROOT / "wlu_mmdet" / layer).rglob("*.py"):
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield importlib.util.resolve_name("." * node.level + (node.module or ""), package)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    used = {name.split(".")[1] for name in imports_of(layer) if name.startswith("wlu_mmdet.")}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_the_core_knows_nothing_of_openmmlab():
    assert not {name.split(".")[0] for name in imports_of("core")} & {
        "mmdet",
        "mmcv",
        "mmengine",
        "cv2",
    }


def test_every_argument_has_a_help_text():
    (verbs,) = build_parser()._subparsers._group_actions
    assert not [a.dest for verb in verbs.choices.values() for a in verb._actions if not a.help]


def test_the_api_reference_shows_the_real_signatures():
    lines = "".join(re.findall(r"```text\n(.*?)```", API, re.DOTALL)).splitlines()
    assert len(lines) == 13
    for line in lines:
        signature = inspect.signature(operator.attrgetter(name := line.split("(")[0])(wlu_mmdet))
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert line == f"{name}{inspect.Signature(bare)}"


def test_the_api_references_examples_run(demo_dir, tmp_path, monkeypatch):
    (tmp_path / "work_dirs").mkdir()
    (tmp_path / "work_dirs" / "demo").symlink_to(demo_dir)
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", API, re.DOTALL)), {})
    assert all((tmp_path / name).exists() for name in ("upgraded", "report", "model.onnx"))
