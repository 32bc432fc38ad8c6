"""Matplotlib plots of a `Result`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastopt._runtime.extras import require_extra

from .record import Record
from .result import Result
from .space.configs import get_config_value
from .space.descriptions import describe, escape_unprintable
from .validation import Mode, get_sign

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:  # `inspect.signature` evaluates annotations, and Matplotlib is optional.
    Axes = Figure = Any

_WINNER_COLOR = "#d1342f"
_MEMBER_COLOR = "#6b8cae"
_MAX_TICKS = 12
_MAX_COLUMNS = 3


def plot_scores(result: Result, ax: Axes | None = None) -> Axes:
    """Plot every member's score by round, with the winner's lineage on top; for a search, by trial.

    Args:
        result: A run, finished or not.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes. `.figure.savefig(path)` saves them.
    """
    ax = ax or _create_figure(1).axes[0]
    successes = [record for record in result.history if record.score is not None]
    if _is_search(result):
        trials, scores = (
            [record.trial for record in successes],
            np.array([record.score for record in successes]),
        )
        best_scores = (np.maximum if result.mode == "max" else np.minimum).accumulate(scores)
        ax.scatter(trials, scores, s=12, color=_MEMBER_COLOR, label="trials")
        ax.step(trials, best_scores, where="post", color=_WINNER_COLOR, label="best so far")
    else:
        curves: dict[int, list[float]] = {}
        for record in result.history:
            curves.setdefault(record.member, []).append(np.nan if record.score is None else record.score)
        # NaNs separate the members in a single line, because halving may have thousands of members.
        rounds = [number for curve in curves.values() for number in (*range(len(curve)), np.nan)]
        values = [score for curve in curves.values() for score in (*curve, np.nan)]
        ax.plot(
            rounds, values, ".-", color=_MEMBER_COLOR, alpha=0.5, linewidth=0.8, markersize=2, label="members"
        )
        winner_scores = np.array([record.score for record in result.lineage], float)
        ax.plot(winner_scores, ".-", color=_WINNER_COLOR, linewidth=2, label="winner's lineage")
    ax.set(xlabel="trial" if _is_search(result) else "round", ylabel="score")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def plot_lineage(result: Result, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot every trial in hyperparameter space, colored by score and connected to its parent.

    The winner's lineage is red, and ends in a star.

    Args:
        result: A run, finished or not.
        x: The hyperparameter on the x axis. The default is the round; for a search, the trial.
        y: The hyperparameter on the y axis. The default is the first one that varies.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.
    """
    y = y or next((name for name in _get_varying_names(result) if name != x), x)
    _check_names(result, [y] if x is None else [x, y])
    assert y is not None
    ax = ax or _create_figure(1).axes[0]
    from matplotlib.collections import LineCollection

    records = [record for record in result.history if record.score is not None]
    if not records:
        return ax
    x_values: list[float]
    if x is None:
        x_values = [record.trial if _is_search(result) else record.round for record in records]
        ax.set_xlabel("trial" if _is_search(result) else "round")
        ax.locator_params(axis="x", integer=True)
    else:
        x_values = _configure_axis(ax, "x", result, x, records)
    y_values = _configure_axis(ax, "y", result, y, records)
    points = {
        record.trial: point
        for record, point in zip(records, zip(x_values, y_values, strict=True), strict=True)
    }
    edges = [(points[record.parent], points[record.trial]) for record in records if record.parent is not None]
    ax.add_collection(LineCollection(edges, colors="0.7", linewidths=0.6, zorder=1))

    scores = np.array([record.score for record in records])
    # A few diverged trials would otherwise give all the others the same color.
    worst_shown_score = np.percentile(scores, 10 if result.mode == "max" else 90)
    color_options: dict[str, Any] = (
        {"cmap": "viridis", "vmin": worst_shown_score}
        if result.mode == "max"
        else {"cmap": "viridis_r", "vmax": worst_shown_score}
    )
    scatter = ax.scatter(x_values, y_values, c=scores, s=16, zorder=3, **color_options)
    ax.figure.colorbar(scatter, ax=ax, label="score", extend="min" if result.mode == "max" else "max")
    lineage_points = np.array([points[record.trial] for record in result.lineage])
    ax.plot(*lineage_points.T, color=_WINNER_COLOR, linewidth=2, zorder=2)
    ax.plot(*lineage_points[-1], "*", color=_WINNER_COLOR, markersize=14, zorder=4)
    return ax


def plot_schedule(result: Result, names: Sequence[str] | None = None) -> Figure:
    """Plot the hyperparameters that trained the winner, round by round, one panel each.

    Args:
        result: A run, finished or not.
        names: The hyperparameters to show. The default is all that vary in the run.

    Returns:
        A new figure.
    """
    names = _select_names(result, names)
    figure = _create_figure(len(names))
    for ax, name in zip(figure.axes, names, strict=True):
        values = _configure_axis(ax, "y", result, name, result.lineage)
        ax.plot(values, ".-", drawstyle="steps-mid", color=_WINNER_COLOR)
    figure.axes[-1].set_xlabel("round")
    figure.axes[-1].locator_params(axis="x", integer=True)
    return figure


def plot_hyperparameters(result: Result, names: Sequence[str] | None = None) -> Figure:
    """Plot the score against each hyperparameter, one panel each. A star marks the winner.

    A point is a trial, colored by its round. Outliers, such as diverged trials, are triangles at the edge.

    Args:
        result: A run, finished or not.
        names: The hyperparameters to show. The default is all that vary in the run.

    Returns:
        A new figure.
    """
    names = _select_names(result, names)
    column_count = min(len(names), _MAX_COLUMNS)
    row_count = math.ceil(len(names) / column_count)
    figure: Figure = _import_pyplot().figure(figsize=(7, 0.6 + 2.4 * row_count), layout="constrained")
    records = [record for record in result.history if record.score is not None]
    scores = [record.score for record in records]
    shown_scores = clip_outliers(scores, result.mode)
    is_clipped, rounds = shown_scores != scores, np.array([record.round for record in records])
    style: dict[str, Any] = {"s": 14, "vmin": 0, "vmax": max(rounds, default=0) or 1, "cmap": "viridis"}
    for index, name in enumerate(names):
        ax = figure.add_subplot(row_count, column_count, index + 1, sharey=figure.axes[0] if index else None)
        ax.set_ylabel("" if index % column_count else "score")
        ax.tick_params(labelleft=not index % column_count)
        values = np.array(_configure_axis(ax, "x", result, name, records), float)
        if result.space[name]["kind"] in ("choice", "mixed"):
            label_length = sum(len(label.get_text()) for label in ax.get_xticklabels())
            ax.tick_params(axis="x", labelrotation=45 if label_length > 20 else 0)
            ax.margins(x=0.15)
        for mask, marker in [(~is_clipped, "o"), (is_clipped, "v" if result.mode == "max" else "^")]:
            scatter = ax.scatter(values[mask], shown_scores[mask], c=rounds[mask], marker=marker, **style)
        is_winner = [record.trial == result.lineage[-1].trial for record in records]
        ax.plot(values[is_winner], shown_scores[is_winner], "*", color=_WINNER_COLOR, markersize=13)
    if not _is_search(result):
        colorbar = figure.colorbar(scatter, ax=figure.axes, label="round")
        colorbar.ax.locator_params(axis="y", integer=True)
    return figure


def clip_outliers(scores: Sequence[Any], mode: Mode) -> NDArray[np.float64]:
    """Clip the worst scores, since a few diverged trials would otherwise flatten all the others in a plot.

    The limit is beyond the worse quartile, by three times that quartile's distance from the best score.
    """
    sign = get_sign(mode)
    merits = sign * np.array(scores, float)
    if len(merits) and (quartile := np.percentile(merits, 25, method="higher")) < merits.max():
        merits = np.maximum(merits, quartile - 3 * (merits.max() - quartile))
    return np.asarray(sign * merits)


def _import_pyplot() -> Any:
    with require_extra("plot"):
        from matplotlib import pyplot

    return pyplot


def _create_figure(panel_count: int) -> Figure:
    figure: Figure = _import_pyplot().figure(figsize=(7, max(4, 1.7 * panel_count)), layout="constrained")
    figure.subplots(panel_count, sharex=True)
    return figure


def _is_search(result: Result) -> bool:
    return not any(record.round for record in result.history)


def _get_varying_names(result: Result) -> list[str]:
    names = [
        name for name, entry in result.space.items() if entry["kind"] != "choice" or len(entry["options"]) > 1
    ]
    return names or list(result.space)


def _select_names(result: Result, names: Sequence[str] | None) -> list[str]:
    names = [names] if isinstance(names, str) else list(names or _get_varying_names(result))
    _check_names(result, names or [None])
    return names


def _check_names(result: Result, names: Sequence[str | None]) -> None:
    for name in names:
        if name not in result.space:
            raise ValueError(f"there is no hyperparameter {name!r} to plot: the run has {list(result.space)}")


def _configure_axis(
    ax: Axes, axis_name: str, result: Result, name: str, records: Sequence[Record]
) -> list[float]:
    """Configure the "x" or "y" axis for the hyperparameter `name`, and return each record's coordinate."""
    distribution, axis = result.space[name], getattr(ax, f"{axis_name}axis")
    axis.set_label_text(escape_unprintable(name), parse_math=False, usetex=False)
    values = [get_config_value(record.config, name, result.space) for record in records]
    numbers = [np.nan if value is None else value for value in values]  # None is an inactive value.
    if distribution["kind"] in ("loguniform", "lograndint") and not np.isnan(numbers).all():
        ax.set(**{f"{axis_name}scale": "log"})
    elif distribution["kind"] == "randint":
        axis.get_major_locator().set_params(integer=True)
    elif distribution["kind"] in ("choice", "mixed"):
        if distribution["kind"] == "choice":
            options = distribution["options"]
        else:
            options = list({repr(item): item for item in map(describe, values) if item is not None}.values())
        if all(type(option) in (int, float) for option in options):
            if len(options) > _MAX_TICKS:
                return numbers
            options = sorted(options)
        options = options or [None]
        positions = {repr(option): position for position, option in enumerate(options)}
        labels = [
            f"{option:g}" if isinstance(option, float) else escape_unprintable(option)[:30]
            for option in options
        ]
        tick_slice = slice(None, None, 1 + (len(options) - 1) // _MAX_TICKS)
        axis.set_ticks(range(len(options))[tick_slice], labels[tick_slice], parse_math=False, usetex=False)
        # An object that training has modified no longer matches its description.
        return [positions.get(repr(describe(value)), np.nan) for value in values]
    return numbers
