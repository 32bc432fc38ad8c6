"""`python -m fastopt`: benchmarks the optimizers on this machine, or shows the status of a tuning run."""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import fastopt
from fastopt._runtime.timing import TimedFunction, format_duration, time_interleaved
from fastopt._serialization.files import replace_atomically

DEFAULT_SIZES = [1000, 16_000, 250_000, 8_000_000]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fastopt")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time one step of each elementwise optimizer")
    bench.add_argument("--rules", nargs="+", type=str.lower, choices=fastopt.RULES, metavar="RULE")
    bench.add_argument("--sizes", nargs="+", type=parse_size, default=DEFAULT_SIZES, metavar="ELEMENTS")
    bench.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    tune = commands.add_parser("tune", help="show the status of a tuning run, live or finished")
    tune.add_argument("directory", type=Path, help="the run's directory= argument")
    html_help = "also write a page with plots and failures; the default is report.html in the directory"
    tune.add_argument("--html", nargs="?", const=True, metavar="FILE", help=html_help)
    tune.add_argument("--watch", action="store_true", help="repeat every few seconds until the run ends")
    args = parser.parse_args(arguments)
    if args.command == "bench":
        print_benchmark(args.rules, args.sizes, args.dtype)
        return
    try:
        (watch_run if args.watch else print_run_status)(args.directory, args.html)
    except (OSError, ModuleNotFoundError, fastopt.tune.DirectoryError) as error:
        parser.exit(1, f"{tune.prog}: error: {error}\n")


def parse_size(text: str) -> int:
    if (size := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {size}")
    return size


def print_benchmark(rule_names: list[str] | None, sizes: list[int], dtype: str) -> None:
    fastopt.show_config()
    print(f"\nThe time of one {dtype} step, and the GB/s that it reads and writes:\n")
    print(f"{'elements':<18}" + "".join(f"{size:>12,}{'GB/s':>6}" for size in sizes))
    for name in rule_names or [name for name, rule in fastopt.RULES.items() if rule._kernel]:
        cells = (format_step_time(name, size, dtype) for size in sizes)
        print(f"{fastopt.RULES[name].__name__:<18}" + "".join(cells), flush=True)


def format_step_time(rule_name: str, size: int, dtype: str) -> str:
    """Time one step on `size` elements, and return the table's cells for the time and the bandwidth."""
    param, grad = np.random.default_rng(0).standard_normal((2, size), np.dtype(dtype))
    create_optimizer: Callable[..., fastopt.Optimizer] = fastopt.RULES[rule_name]
    opt = create_optimizer(param)
    seconds = time_interleaved({"step": TimedFunction(partial(opt.step, grad))}, rounds=3)["step"]
    slot_count = sum(isinstance(value, np.ndarray) for value in opt.state.values())
    # A step reads the gradient, and reads and writes the parameter and each state array.
    byte_count = param.nbytes * (3 + 2 * slot_count)
    return f"{format_duration(seconds):>12}{byte_count / seconds / 1e9:>6.0f}"


def watch_run(directory: Path, html: str | bool | None) -> None:
    """Repeat `print_run_status` until the run ends or the user presses Ctrl-C."""
    from fastopt.tune.report import REFRESH_SECONDS

    with suppress(KeyboardInterrupt):
        while print_run_status(directory, html):
            print(flush=True)
            time.sleep(REFRESH_SECONDS)


def print_run_status(directory: Path, html: str | bool | None) -> bool:
    """Print the status of the run in `directory`, and return whether the run is live.

    `html` is the path of the page to write, True for the default path, or None.
    """
    from fastopt.tune import load, report
    from fastopt.tune.space.descriptions import escape_unprintable

    result = load(directory, state=False)
    print(report.format_text(result))
    if html is not None:
        path = (Path(html) if isinstance(html, str) else directory / "report.html").expanduser()
        page = report.format_html(result, str(directory))
        with replace_atomically(path) as file:
            file.write(page.encode(errors="backslashreplace"))
        print(f"\nWrote {escape_unprintable(path)}")
    return result.live


if __name__ == "__main__":
    main()
