"""The progress bar, data frames, plots and public signatures."""

import inspect
import io
import typing

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from tuning_problems import SPACE, run_pbt, run_ranked_pbt, start_python

from fastopt import tune

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
    pyplot.close("all")


def test_progress_bar_counts_resumed_trials_and_shows_best_score(capsys, tmp_path):
    run_pbt(directory=tmp_path, rounds=2)
    assert capsys.readouterr() == ("", "")
    result = run_pbt(directory=tmp_path, progress=True)
    output = capsys.readouterr().err
    assert all(part in output for part in ("10/30", "30/30", f"best={result.best_score:.6g}"))


def test_data_frame_matches_history():
    result = run_pbt(space=SPACE | {"score": [None, 1]})
    frame = result.to_dataframe()
    assert frame["score"].tolist() == [record.score for record in result.history]
    assert frame["config.score"].tolist() == [record.config["score"] for record in result.history]
    assert frame["parent"].dropna().tolist() == [record.parent for record in result.history[5:]]
    assert frame["config.steps"].dtype == np.int64


def test_plot_scores_draws_members_and_winner():
    result = run_pbt()
    members, winner = tune.plot_scores(result).lines
    curves = np.reshape(members.get_ydata(), (5, 7))  # each ends in a gap
    np.testing.assert_equal(curves[:, :6].ravel("F"), [record.score for record in result.history])
    assert list(winner.get_ydata()) == [record.score for record in result.lineage]


def test_plot_lineage_connects_trials_to_parents():
    result = run_pbt()
    ax = tune.plot_lineage(result, "lr", "noise")
    points = [[record.config["lr"], record.config["noise"]] for record in result.history]
    expected = [[points[record.parent], points[record.trial]] for record in result.history[5:]]
    np.testing.assert_equal(np.array(ax.collections[0].get_segments()), expected)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")


def test_plot_schedule_has_panel_per_varying_hyperparameter():
    result = run_pbt(space=SPACE | {"constant": 1, "$\\odd$": ["$\\a$", "b"]})
    axes = tune.plot_schedule(result).axes
    assert [ax.get_ylabel() for ax in axes] == [*SPACE, "$\\odd$"]
    assert list(axes[0].lines[0].get_ydata()) == [config["lr"] for config in result.schedule]
    with pytest.raises(ValueError, match="no hyperparameter 'rl'"):
        tune.plot_schedule(result, ["rl"])


def test_plot_hyperparameters_draws_each_trial_and_marks_winner():
    result = run_pbt(lambda state, config, rng: (state, rng.random()), SPACE | {"constant": 1})
    *axes, colorbar = tune.plot_hyperparameters(result).axes
    assert [ax.get_xlabel() for ax in axes] == list(SPACE)
    assert (axes[0].get_xscale(), colorbar.get_ylabel()) == ("log", "round")
    expected = [[record.config["lr"], record.score] for record in result.history]
    assert axes[0].collections[0].get_offsets().tolist() == expected
    assert axes[0].lines[0].get_xydata().tolist() == [[result.best_config["lr"], result.best_score]]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_plot_hyperparameters_draws_diverged_trials_at_edge(mode, sign):
    scores = [1, 2, 3, 4, 1e30, np.nan]
    result = tune.grid_search(lambda config: sign * scores[config["x"]], {"x": tune.randint(0, 5)}, mode=mode)
    (ax,) = tune.plot_hyperparameters(result, "x").axes
    inliers, outliers = (collection.get_offsets().tolist() for collection in ax.collections)
    assert (inliers, outliers) == ([[x, sign * scores[x]] for x in range(4)], [[4, sign * 13]])


def test_plot_hyperparameters_accepts_run_without_scores(tmp_path):
    with tune.Controller(SPACE, rounds=2, mode="min", directory=tmp_path) as controller:
        controller.ask()
        axes = tune.plot_hyperparameters(tune.load(tmp_path)).axes
    assert [len(ax.collections[0].get_offsets()) for ax in axes] == [0] * len(SPACE)


def test_plots_support_searches_and_failures():
    grid = tune.grid_search(lambda config: 1 / config["x"], {"x": [0, 4, 1, 8], "y": "ab"}, mode="min")
    assert list(tune.plot_scores(grid).lines[0].get_ydata()) == [0.25, 0.25, 0.125]
    for result in (grid, run_ranked_pbt(lambda state, config, rng: (state, 1 / config["x"]))):
        scatter = tune.plot_lineage(result).collections[1]
        assert len(scatter.get_offsets()) == len(result.history) - len(result.failures)
        assert len(tune.plot_schedule(result).axes) == 1


def test_in_process_run_needs_only_numpy_and_errors_name_extras():
    code = """
        import sys
        for name in "cloudpickle filelock loky matplotlib optuna pandas scipy threadpoolctl tqdm".split():
            sys.modules[name] = None
        import pytest, tuning_problems
        from fastopt import tune
        result = tuning_problems.run_pbt()
        for extra, call in {
            "tune": lambda: tuning_problems.run_pbt(workers=2),
            "plot": lambda: tune.plot_scores(result),
            "optuna": result.to_optuna_study,
            "pandas": result.to_dataframe,
        }.items():
            with pytest.raises(ModuleNotFoundError, match=f"'{extra}' extra"):
                call()
    """
    with start_python(code) as process:
        assert process.wait() == 0


def test_inactive_values_are_gaps_in_plots():
    space = {
        "opt": [{"kind": 0}, {"kind": 1, "lr": tune.loguniform(0.1, 1)}],
        "decay": ["off", tune.uniform(0, 1)],
    }
    result = run_pbt(lambda state, config, rng: (state, config["opt"]["kind"]), space, exploit=None)
    axes = tune.plot_schedule(result).axes
    assert [ax.get_ylabel() for ax in axes] == ["opt.kind", "opt.lr", "decay"]
    assert np.isnan(axes[1].lines[0].get_ydata()).all()
    for name in ("opt.lr", "decay"):
        assert tune.plot_lineage(result, y=name).get_ylabel() == name
        assert tune.plot_hyperparameters(result, name).axes[0].get_xlabel() == name


@pytest.mark.parametrize("name", tune.__all__)
def test_public_annotations_can_be_evaluated(name):
    value = getattr(tune, name)
    members = vars(value).values() if isinstance(value, type) else [value]
    assert typing.get_type_hints(value) is not None
    for member in members:
        if inspect.isfunction(function := getattr(member, "fget", member)):
            assert inspect.signature(function).parameters


def test_surrogates_are_escaped_in_plots_and_kept_in_data_frame(caplog):
    caplog.set_level("CRITICAL", "fastopt")  # pytest-xdist cannot send a captured log with a surrogate.

    def train(state, config, rng):
        if config["lr"] > 0.5:
            raise ValueError("file\udc80")
        return state, {"score": config["lr"], "note\udc80": "file\udc80"}

    result = run_pbt(
        train, {"name\udc80": ["file\udc80", "line\n"], "lr": tune.uniform(0, 1)}, metric="score"
    )
    ax = tune.plot_schedule(result).axes[0]
    assert ax.get_ylabel() == r"name\udc80"
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"file\udc80", r"line\n"]
    frame = result.to_dataframe()
    assert set(frame["config.name\udc80"]) <= {"file\udc80", "line\n"}
    assert set(frame["metrics.note\udc80"].dropna()) == {"file\udc80"}
