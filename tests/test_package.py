"""What importing fastopt does and does not do, and what the package holds."""

import re
import sys
import tomllib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import fastopt
from subprocesses import run_script

PACKAGE = Path(fastopt.__file__).parent
EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


def test_core_imports_only_numpy_and_threadpoolctl():
    script = """
        import sys, numpy.random
        before = set(sys.modules)
        import fastopt, fastopt._serialization.checkpoint, fastopt.losses, fastopt.training, fastopt.tune
        fastopt.Adam(numpy.ones(1)).step([1])
        print(*(name for name, module in sys.modules.items() if name not in before and module.__spec__))
    """
    imported = {name.partition(".")[0] for name in run_script(script).split()}
    standard = sys.stdlib_module_names | {"_missing_stdlib_info"}  # which Python 3.15 leaves off its list
    assert imported - standard <= {"fastopt", "numpy", "threadpoolctl"}


def test_import_has_no_process_wide_side_effects():
    script = """
        import logging, os, signal, sys, threading, warnings, numpy as np

        def get_process_state():
            threads = os.listdir("/proc/self/task") if sys.platform == "linux" else threading.enumerate()
            subnormal = np.float32(1e-38) / np.float32(4)
            return [
                dict(os.environ), len(threads), float(subnormal), np.geterr(), list(warnings.filters),
                list(logging.root.handlers), signal.getsignal(signal.SIGINT), list(sys.path),
                list(sys.meta_path), list(sys.path_hooks),
            ]

        before = get_process_state()
        import fastopt, fastopt.losses, fastopt.training, fastopt.tune
        fastopt.Adam(np.ones(1)).step([1])
        assert get_process_state() == before
    """
    assert run_script(script) == ""


def test_import_defers_slow_modules():
    script = """
        import sys, numpy, threadpoolctl
        before = set(sys.modules)
        import fastopt
        print(*set(sys.modules) - before)
    """
    slow = {"dataclasses", "json", "logging", "numpy.ma", "numpy.random", "zipfile", "fastopt.tune"}
    assert not slow & set(run_script(script).split())


@pytest.mark.peers
@pytest.mark.parametrize("imports", ["fastopt, torch, sklearn.cluster", "sklearn.cluster, torch, fastopt"])
def test_thread_pool_coexists_with_torch_and_scikit_learn(imports):
    script = f"""
        import {imports}
        import numpy as np
        param, points = np.zeros(2**22, np.float32), np.repeat([[0.0], [8.0]], 1000, axis=0)
        opt = fastopt.SGD(param, 1.0)
        for _ in range(3):
            opt.step((torch.ones(2**22) * 2).numpy())
            centers = sklearn.cluster.KMeans(2, random_state=0).fit(points).cluster_centers_
        print(param.min(), param.max(), centers.max(), torch.from_numpy(param).mean().item())
    """
    assert run_script(script, FASTOPT_NUM_THREADS="2").split() == ["-6.0", "-6.0", "8.0", "-6.0"]


FIT = "fastopt.fit(lambda p, batch: (0.0, p), fastopt.SGD(np.ones(1)), np.ones((4, 1)), epochs=1, {})"
SEARCH = "fastopt.tune.grid_search(len, {{'x': [1]}}, mode='min', {})"


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("torch", "import fastopt.torch"),
        ("sklearn", "fastopt.sklearn"),
        ("scipy", "from fastopt.scipy import Adam"),
        ("progress", FIT.format("progress=True")),
        ("plot", FIT.format("progress=False") + ".plot()"),
        ("pandas", FIT.format("progress=False") + ".to_dataframe()"),
        ("tune", SEARCH.format("workers=2")),
        ("tune", SEARCH.format("directory=sys.argv[1]")),
        ("progress", SEARCH.format("progress=True")),
        ("pandas", SEARCH.format("") + ".to_dataframe()"),
    ],
)
def test_missing_extra_error_names_install_command(extra, use, tmp_path):
    script = f"""
        import os, sys, numpy as np, fastopt
        sys.path[:] = [path for path in sys.path if os.path.basename(path) != "site-packages"]
        try:
            {use}
        except ModuleNotFoundError as error:
            print(error.name, error)
    """
    module, _, message = run_script(script, tmp_path).partition(" ")
    assert f'pip install ".[{extra}]"' in message
    provided = {re.split("[<=>]", requirement)[0] for requirement in EXTRAS[extra]}
    assert module in provided or ("scikit-learn" in provided and module in ("sklearn", "scipy"))


def test_package_is_typed_and_compiled_modules_have_stubs():
    compiled = [path for path in PACKAGE.rglob("*") if path.name.endswith(tuple(EXTENSION_SUFFIXES))]
    assert compiled
    assert all(path.with_name(path.name.partition(".")[0] + ".pyi").is_file() for path in compiled)
    assert (PACKAGE / "py.typed").is_file()


def test_kernels_import_no_python_module_of_fastopt():
    # import-linter reads only Python.
    sources = [path for path in (PACKAGE / "_kernels").rglob("*.p[xy][dix]") if path.suffix != ".pyi"]
    if not sources:
        pytest.skip("a wheel has no Cython sources")
    import_pattern = re.compile(r"^\s*(from (fastopt|\.)\S* import|import fastopt)", re.MULTILINE)
    assert [path.name for path in sources if import_pattern.search(path.read_text("utf-8"))] == []
