"""The code in the manual and in the docstrings runs."""

import ast
import doctest
import re
import textwrap
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import fastopt
from subprocesses import run_script

ROOT, PACKAGE = Path(__file__).parent.parent, Path(fastopt.__file__).parent
CODE_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
FRAMEWORK_NAMES = re.compile(r"transformers|lightning|stable_baselines3")
PEER_NAMES = re.compile(r"\btorch\b|\bjax\b|optax|define_rule")


def get_marks(code):
    """Return the marker of the extra that `code` needs, if it needs one."""
    if FRAMEWORK_NAMES.search(code):
        return [pytest.mark.frameworks]
    return [pytest.mark.peers] if PEER_NAMES.search(code) else []


def find_page_scripts():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
        if code := "\n".join(textwrap.dedent(block) for _, block in blocks):
            yield pytest.param(
                code, id=page.relative_to(ROOT).as_posix(), marks=get_marks(code) or pytest.mark.slow
            )


def find_docstring_examples():
    """Parse the source, since doctest skips an object whose `__module__` is its public module."""
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text("utf-8")
        module_name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )
        for node in ast.walk(ast.parse(source)) if ">>>" in source else ():
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                _, prompt, code = (ast.get_docstring(node) or "").partition(">>>")
                if prompt:
                    test_id = f"{module_name}.{getattr(node, 'name', '__doc__')}"
                    yield pytest.param(
                        module_name,
                        ast.get_docstring(node),
                        id=test_id,
                        marks=get_marks(module_name + " " + code),
                    )


@pytest.mark.parametrize("code", list(find_page_scripts()))
def test_page_runs_as_one_script(code, tmp_path):
    run_script(code, cwd=tmp_path)


@pytest.mark.parametrize(("module_name", "docstring"), list(find_docstring_examples()))
def test_docstring_examples(module_name, docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = vars(import_module(module_name)) | {"np": np, "fastopt": fastopt}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(docstring, namespace, module_name, None, 0)
    )
    assert result.attempted
    assert not result.failed


def test_reference_lists_every_public_name():
    reference = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    assert {name for name in fastopt.__all__ if f"::: fastopt.{name}\n" not in reference} == set()
