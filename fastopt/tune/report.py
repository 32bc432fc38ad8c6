"""Formats the status of a run as text for a terminal, or as a self-contained HTML page."""

import base64
import io
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from .plots import clip_outliers, plot_hyperparameters, plot_lineage, plot_schedule, plot_scores
from .record import Record
from .result import Result
from .schedulers.race import find_leaders
from .space.configs import get_config_value
from .space.descriptions import escape_unprintable
from .validation import get_sign

Table = list[list[str]]  # The first row is the header.

_METHOD_TITLES = {
    "grid": "Grid search",
    "random": "Random search",
    "halving": "Successive halving",
    "pbt": "PBT",
}
REFRESH_SECONDS = 5
_MAX_ROWS = 10
_MAX_FAILURES = 100
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1, summary, p { overflow-wrap: anywhere }
img { width: 44rem; max-width: 100% }
div, pre { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .7rem; border-bottom: 1px solid #d9dfe6 }
pre { background: #f4f6f8; padding: .7rem }
"""


def format_text(result: Result) -> str:
    parts = ["\n".join(_format_summary(result))]
    for title, table in _create_tables(result):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        parts.append("\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]))
    if failures := _group_failures(result):
        parts.append("\n".join(["Failures", *(headline for headline, _ in failures[:_MAX_ROWS])]))
    return "\n\n".join(parts)


def format_html(result: Result, title: str) -> str:
    """Return the page for a result of `load`. While the run is live, a browser reloads the page."""
    body = [f"<h1>{escape(title)}</h1>", *(f"<p>{escape(line)}</p>" for line in _format_summary(result))]
    if result.live:
        body.append(f"<p>This page was written at {time.strftime('%Y-%m-%d %H:%M:%S')}.</p>")
    for name, table in _create_tables(result):
        rows = (_format_html_row(row, "td" if index else "th") for index, row in enumerate(table))
        body += [f"<h2>{name}</h2><div><table>", *rows, "</table></div>"]
    for name, png in _render_plots(result):
        body.append(f'<h2>{name}</h2><img alt="{name}" src="data:image/png;base64,{png}">')
    body += ["<h2>Failures</h2>", "" if result.failures else "<p>None.</p>"]
    for headline, traceback in _group_failures(result)[:_MAX_FAILURES]:
        body.append(f"<details><summary>{escape(headline)}</summary><pre>{escape(traceback)}</pre></details>")
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    refresh = f'<meta http-equiv="refresh" content="{REFRESH_SECONDS}">\n' if result.live else ""
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"{refresh}<style>{_STYLE}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _format_summary(result: Result) -> Iterator[str]:
    status = f"running, {len(result.running)} in progress" if result.live else "not running"
    counts = f"{len(result.history):,} trials finished, {len(result.failures):,} of them failed"
    yield f"{_METHOD_TITLES.get(result.method or '', 'Tuning')}, {status}: {counts}."
    if result.method in ("pbt", "halving"):
        noun = "member" if result.method == "pbt" else "config"
        count = len({record.member for record in [*result.history, *result.running]})
        yield f"Each trial is one round of one {noun}; {noun}s so far: {count:,}."
    if result.lineage:
        source = "in the final race" if result.race else "so far"
        trial = result.lineage[-1].trial
        yield f"Best score {source} ({result.mode}): {result.best_score:.6g}, from trial {trial}."


def _create_tables(result: Result) -> Iterator[tuple[str, Table]]:
    records = {record.trial: record for record in result.history}
    leaders = find_leaders(result.method or "", get_sign(result.mode), records, result.race or {}, _MAX_ROWS)
    if leaders:
        names = list(dict.fromkeys(name for record in leaders for name in record.metrics))
        cells = [[record.score, *map(record.metrics.get, names)] for record in leaders]
        yield "Leaders", _create_table(result, leaders, ["score", *names], cells)
    if running := result.running[:_MAX_ROWS]:
        cells = [[round(time.time() - (record.started or 0))] for record in running]
        yield "In progress", _create_table(result, running, ["seconds"], cells)


def _create_table(
    result: Result,
    records: Sequence[Record],
    extra_columns: list[str],
    extra_cells: Sequence[Sequence[object]],
) -> Table:
    """Return a row for each record, with its trial number, its `extra_cells` and its config."""
    id_columns = ["trial"] if result.method in ("grid", "random") else ["trial", "member", "round"]
    rows: list[list[object]] = [[*id_columns, *extra_columns, *result.space]]
    for record, cells in zip(records, extra_cells, strict=True):
        config = (get_config_value(record.config, name, result.space) for name in result.space)
        rows.append([*(getattr(record, column) for column in id_columns), *cells, *config])
    return [
        [f"{cell:.6g}" if isinstance(cell, float) else escape_unprintable(cell) for cell in row]
        for row in rows
    ]


def _group_failures(result: Result) -> list[tuple[str, str]]:
    """Return a headline and the traceback for each distinct error, the most frequent first."""
    trials_by_error = defaultdict(list)
    for record in result.failures:
        trials_by_error[record.error or ""].append(record.trial)
    failures = []
    for error, trials in sorted(trials_by_error.items(), key=lambda pair: -len(pair[1])):
        lines = (line for line in error.splitlines() if line[:1].strip() and not line.startswith("Traceback"))
        others = f" and {len(trials) - 1:,} more" if trials[1:] else ""
        failures.append((f"Trial {trials[0]}{others}: {escape_unprintable(next(lines, ''))[:300]}", error))
    return failures


def _format_html_row(cells: Iterable[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _render_plots(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the title and the base64-encoded PNG of each plot."""
    if not result.lineage:
        return
    scores_ax = plot_scores(result)
    scores = [record.score for record in result.history if record.score is not None]
    shown_scores = [*clip_outliers(scores, result.mode), *(record.score or 0.0 for record in result.lineage)]
    if margin := 0.05 * (max(shown_scores) - min(shown_scores)):
        scores_ax.set_ylim(min(shown_scores) - margin, max(shown_scores) + margin)
    figures: dict[str, Any] = {"Scores": scores_ax.figure}
    if result.space:
        figures["Score by hyperparameter"] = plot_hyperparameters(result)
    if result.space and result.method == "pbt":
        ranges = (name for name, entry in result.space.items() if "low" in entry)
        figures["Lineage"] = plot_lineage(result, y=next(ranges, None)).figure
    if any(config != result.best_config for config in result.schedule):
        figures["Schedule"] = plot_schedule(result)
    from matplotlib import pyplot

    for name, figure in figures.items():
        figure.savefig(png := io.BytesIO(), format="png", dpi=140)
        pyplot.close(figure)
        yield name, base64.b64encode(png.getvalue()).decode()
