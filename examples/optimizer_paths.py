"""Draw the classic rules' trajectories on four loss surfaces: python examples/optimizer_paths.py [paths.png]

Each rule has one learning rate for all four: of those on a grid that keep its trajectories inside the axes,
the one that takes the fewest steps in total.
"""

import sys
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import fastopt

STEPS, TOLERANCE, AXIS_LIMITS = 500, 0.1, (2.4, 1.25)
LEARNING_RATES = [digit * 10.0**power for power in range(-3, 2) for digit in (1, 2, 5)]
ORDER = (
    "SGD Momentum Nesterov Adagrad Adadelta RMSprop Adam AdamW "
    "AMSGrad NAdam RAdam Adamax AdaBelief AdaBound AMSBound Lion"
)


class Surface(NamedTuple):
    loss: Callable
    start: tuple[float, float]
    minima: list[tuple[float, float]]


def compute_saddle_loss(x, y):
    return (x - 1) ** 2 / 8 + (y**2 - 0.49) ** 2


def compute_plateau_loss(x, y):
    return -np.exp(-((x - 1) ** 2) - 2 * (y - 0.2) ** 2)


def compute_ravine_loss(x, y):
    return (x - 1.4) ** 2 / 20 + 5 * (y - np.sin(1.4 * (x - 1.4)) / 2.5) ** 2


def compute_local_minima_loss(x, y):
    return (x - 1.2) ** 2 / 8 + y**2 - np.cos(6 * (x - 1.2)) / 7


SURFACES = {
    "Saddle": Surface(compute_saddle_loss, (-1.7, 1e-6), [(1, 0.7), (1, -0.7)]),
    "Plateau": Surface(compute_plateau_loss, (-1.7, -0.5), [(1, 0.2)]),
    "Ravine": Surface(compute_ravine_loss, (-1.7, 0.05), [(1.4, 0)]),
    "Local minima": Surface(compute_local_minima_loss, (-1.3, 0.7), [(1.2, 0)]),
}


def compute_trajectories(rule, surface):
    """Return the trajectories, of shape (len(LEARNING_RATES), STEPS + 1, 2)."""
    points = np.tile(surface.start, (len(LEARNING_RATES), 1))
    groups = [fastopt.Group(point, lr=lr) for point, lr in zip(points, LEARNING_RATES, strict=True)]
    optimizer = rule(groups, bounds=(-1e3, 1e3))  # The bounds keep diverging runs finite.
    path = [points.copy()]
    for _ in range(STEPS):
        # Complex-step differentiation gives the gradient to machine precision.
        x, y = points.T[:, :, None] + 1e-30j * np.eye(2)[:, None]
        optimizer.step(list(surface.loss(x, y).imag * 1e30))
        path.append(points.copy())
    return np.stack(path, axis=1)


def count_steps_to_converge(paths, surface):
    """Return the step from which each path stays within TOLERANCE of a minimum, or else STEPS + 1."""
    is_outside = np.linalg.norm(paths[:, :, None] - surface.minima, axis=-1).min(axis=-1) > TOLERANCE
    return STEPS + 1 - is_outside[:, ::-1].argmax(axis=1)


def draw_trajectory(ax, surface, path, steps):
    x, y = np.meshgrid(*(np.linspace(-edge, edge, 100) for edge in AXIS_LIMITS))
    losses = surface.loss(x, y)
    normalized_losses = np.sqrt((losses - losses.min()) / np.ptp(losses))
    ax.contourf(x, y, normalized_losses, 14, cmap="Blues_r", vmin=-0.6, vmax=1)
    ax.contour(x, y, normalized_losses, 14, colors="steelblue", linewidths=0.25)
    ax.plot(*np.transpose(surface.minima), "*", color="gold", ms=15, mec="k", mew=0.5)
    ax.plot(*path[: steps + 1].T, color="crimson", linewidth=1.4)
    ax.plot(*path[: steps + 1 : 10].T, ".", color="k", ms=4)
    ax.plot(*path[0], "o", color="w", mec="k")
    text, text_color, background_color = (
        (f"{steps} steps", "k", "w") if steps <= STEPS else ("unsettled", "w", "dimgray")
    )
    ax.text(
        -2.3, -1.12, text, color=text_color, bbox={"facecolor": background_color, "linewidth": 0, "pad": 1.5}
    )
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()), xticks=[], yticks=[])


def main(output_path="paths.png"):
    figure = Figure(figsize=(9, 19), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)
    rows = figure.subplots(len(ORDER.split()), len(SURFACES))
    results = {}
    for name, row in zip(ORDER.split(), rows, strict=True):
        paths = [compute_trajectories(getattr(fastopt, name), surface) for surface in SURFACES.values()]
        steps = np.array(list(map(count_steps_to_converge, paths, SURFACES.values())))
        is_inside_axes = (np.abs(paths) < AXIS_LIMITS).all(axis=(0, 2, 3))
        best = np.where(is_inside_axes, steps.sum(axis=0), np.inf).argmin()
        for ax, surface, path, count in zip(row, SURFACES.values(), paths, steps[:, best], strict=True):
            draw_trajectory(ax, surface, path[best], count)
        row[0].set_ylabel(
            f"{name}\nlr {LEARNING_RATES[best]:g}", rotation=0, ha="right", va="center", fontsize=12
        )
        results[name] = dict(zip(SURFACES, steps[:, best].tolist(), strict=True))
    for ax, title in zip(rows[::4].flat, cycle(SURFACES)):
        ax.set_title(title, fontsize=13)
    figure.savefig(output_path, dpi=120)
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
