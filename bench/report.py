"""Run benchmarks. Write the full tables to build/bench/results.md, and the short ones into the manual."""

import argparse
import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import performance_page
from results import Result
from tables import format_full_tables

ROOT = Path(__file__).resolve().parent.parent
PAGE, STORE = ROOT / "docs/performance.md", ROOT / "build/bench"


def run_benchmarks(tests):
    output = STORE / "last_run.json"
    command = ["pytest", *tests, "--benchmark-quiet", f"--benchmark-json={output}"]
    subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    entries = json.loads(output.read_text())["benchmarks"]
    return {entry["fullname"]: (entry["group"], entry["extra_info"]) for entry in entries}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tests", nargs="*", default=performance_page.TESTS, help="as for pytest (default: the manual's)"
    )
    STORE.mkdir(parents=True, exist_ok=True)
    results_path = STORE / "results.json"
    recorded = json.loads(results_path.read_text()) if results_path.exists() else {}
    # A process for each file, so that one's peers leave no threads behind for the next.
    for _, tests in groupby(sorted(parser.parse_args().tests), lambda test: test.partition("::")[0]):
        recorded |= run_benchmarks(tests)
        results_path.write_text(json.dumps(recorded))
    results = {test: Result(*record) for test, record in recorded.items()}
    (STORE / "results.md").write_text(format_full_tables(results.values()), "utf-8")
    PAGE.write_text(performance_page.fill_tables(PAGE.read_text("utf-8"), results), "utf-8")


if __name__ == "__main__":
    main()
