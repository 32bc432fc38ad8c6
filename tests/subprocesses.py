import os
import subprocess
import sys
import textwrap
from pathlib import Path

import fastopt


def create_environment(**variables):
    """Let a child import the fastopt under test, wherever it runs."""
    return {**os.environ, "PYTHONPATH": str(Path(fastopt.__file__).parents[1]), **variables}


def run_python(*arguments, cwd=None, **variables):
    """Return what a new interpreter prints, or raise with its error output."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=600, cwd=cwd, env=create_environment(**variables)
    )
    print(process.stderr[-5000:], file=sys.stderr)
    process.check_returncode()
    return process.stdout


def run_script(script, *arguments, **variables):
    return run_python("-c", textwrap.dedent(script), *arguments, **variables)


def run_isolated(function, *arguments, **variables):
    """Call a test module's function in a new interpreter. The arguments must be literals."""
    script = f"""
        import faulthandler, sys
        faulthandler.enable()
        sys.path[:] = {sys.path!r}
        from {function.__module__} import {function.__name__}
        {function.__name__}(*{arguments!r})
    """
    return run_script(script, **variables)
