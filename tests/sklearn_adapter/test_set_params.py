"""Changes to an estimator's arguments and weights between calls of `partial_fit` and warm-started `fit`."""

import copy
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fastopt
from fastopt.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(60, 4))
Y = X[:, 0] * X[:, 1]
ARGUMENTS = {"hidden_layer_sizes": 5, "batch_size": 20, "max_iter": 2, "alpha": 0.3, "random_state": 0}


def fit_regressor(estimator=MLPRegressor, **arguments):
    return estimator(**ARGUMENTS | arguments).partial_fit(X, Y)


def flatten_weights(model):
    return np.concatenate([array.ravel() for array in model.coefs_ + model.intercepts_])


@pytest.mark.parametrize(
    ("solver", "changes", "optimizer_attributes"),
    [
        ("adam", {"learning_rate_init": 0.05}, {"learning_rate_init": 0.05}),
        ("adam", {"solver_options__lr": 0.05}, {"learning_rate_init": 0.05}),
        ("adam", {"beta_1": 0.5, "epsilon": 0.1}, {"beta_1": 0.5, "epsilon": 0.1}),
        ("adam", {"solver_options": {"betas": [0.9, 0.5]}}, {"beta_2": 0.5}),
        ("sgd", {"learning_rate_init": 0.05}, {"learning_rate": 0.05}),
        ("sgd", {"momentum": 0.5}, {"momentum": 0.5}),
        ("sgd", {"momentum": 0}, {"momentum": 0}),
        ("sgd", {"nesterovs_momentum": False}, {"nesterov": False}),
        (
            "sgd",
            {"learning_rate": "invscaling", "power_t": 0.25, "learning_rate_init": 0.1},
            {
                "lr_schedule": "invscaling",
                "power_t": 0.25,
                "learning_rate_init": 0.1,
                "learning_rate": 0.1 / 61**0.25,
            },
        ),
    ],
    ids=str,
)
def test_changed_arguments_match_edits_of_sklearn_optimizer(solver, changes, optimizer_attributes):
    actual = fit_regressor(solver=solver).set_params(**changes)
    expected = fit_regressor(neural_network.MLPRegressor, solver=solver)
    vars(expected._optimizer).update(optimizer_attributes)
    for model in (actual, expected) * 2:
        model.partial_fit(X, Y)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-10)


@pytest.mark.parametrize(("first", "second"), [(0, 0.1), (0.1, 0), (0.1, 0.2)])
def test_changed_weight_decay_adds_to_alpha(first, second):
    actual = fit_regressor(solver_options={"weight_decay": first})
    expected = fit_regressor(neural_network.MLPRegressor, alpha=0.3 + 20 * first)
    actual.set_params(solver_options={"weight_decay": second} if second else None).partial_fit(X, Y)
    expected.set_params(alpha=0.3 + 20 * second).partial_fit(X, Y)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-10)


@pytest.mark.parametrize("solver", [name for name in fastopt.RULES if name != "rprop"])
def test_changed_options_match_edits_of_optimizer(solver):
    actual = fit_regressor(solver=solver)
    expected = copy.deepcopy(actual)
    options = {"lr": 0.02, "clip_norm": 0.5, "ema_decay": 0.5}
    actual.set_params(solver_options=options).partial_fit(X, Y)
    for name, value in options.items():
        setattr(expected.optimizer_, name, value)
    assert_array_equal(flatten_weights(actual), flatten_weights(expected.partial_fit(X, Y)))
    optimizer = actual.set_params(solver_options=None).partial_fit(X, Y).optimizer_
    default_lr = fit_regressor(solver=solver).optimizer_.lr
    assert (optimizer.lr, optimizer.clip_norm, optimizer.step_count) == (default_lr, None, 9)


def test_in_place_edit_of_solver_options_is_applied():
    model = fit_regressor(solver_options={"bounds": [-9, np.array([9.0])]})
    model.solver_options["bounds"][1][0] = 0.01
    assert flatten_weights(model.partial_fit(X, Y)).max() == 0.01


@pytest.mark.parametrize("copy_model", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))])
def test_unchanged_schedule_keeps_its_state(copy_model):
    plateau = fastopt.schedules.ReduceOnPlateau(0.01, factor=0.5, patience=0, threshold=0.9)
    model = copy_model(fit_regressor(solver_options={"lr": plateau}).partial_fit(X, Y))
    model.set_params(solver_options__clip_norm=5).partial_fit(X, Y)
    assert (model.optimizer_.current_lr, plateau.lr) == (0.0025, 0.01)


def test_return_to_constant_policy_restores_initial_lr():
    model = fit_regressor(solver="sgd", learning_rate="invscaling").partial_fit(X, Y)
    assert model.set_params(learning_rate="constant").partial_fit(X, Y).optimizer_.lr == 0.001


def test_changed_solver_continues_from_current_weights():
    actual, expected = fit_regressor(), fit_regressor(neural_network.MLPRegressor)
    del expected._optimizer
    for model in (actual, expected):
        model.set_params(solver="sgd").partial_fit(X, Y)
    assert_allclose(flatten_weights(actual), flatten_weights(expected), rtol=1e-10)


@pytest.mark.parametrize(
    ("solver", "options", "name"),
    [("adam", {"lr": 1, "clip_norm": -1}, "clip_norm"), ("rprop", {"lr": 1, "clip_norm": 1e-3}, "lr")],
)
def test_invalid_change_raises_and_preserves_model(solver, options, name):
    model, expected = fit_regressor(solver=solver), fit_regressor(solver=solver)
    with pytest.raises(ValueError, match=name):
        model.set_params(solver_options=options).partial_fit(X, Y)
    model.set_params(solver_options=None).partial_fit(X, Y)
    assert_array_equal(flatten_weights(model), flatten_weights(expected.partial_fit(X, Y)))


@pytest.mark.parametrize("first", [{}, {"solver": "lbfgs"}, {"early_stopping": True}])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_warm_start_applies_changed_arguments(first, early_stopping):
    model = MLPRegressor(warm_start=True, **ARGUMENTS | first).fit(X, Y)
    weights = flatten_weights(model)
    model.set_params(solver="sgd", solver_options__lr=0.0, early_stopping=early_stopping).fit(X, Y)
    assert type(model.optimizer_) is fastopt.SGD
    assert_array_equal(flatten_weights(model), weights)


def test_pickle_without_recorded_arguments_applies_later_changes():
    model = fit_regressor()
    del model._optimizer.arguments
    model = pickle.loads(pickle.dumps(model)).set_params(learning_rate_init=0.5)
    assert model.partial_fit(X, Y).optimizer_.lr == 0.5


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_joblib_copy_trains_like_original(state_dtype, tmp_path):
    model = fit_regressor(hidden_layer_sizes=1100, solver_options={"state_dtype": state_dtype})
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model")
    assert_array_equal(flatten_weights(loaded.partial_fit(X, Y)), flatten_weights(model.partial_fit(X, Y)))


@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_manually_set_weights_match_sklearn(solver):
    models = [cls(solver=solver, **ARGUMENTS) for cls in (MLPClassifier, neural_network.MLPClassifier)]
    for model in models:
        model.coefs_, model.intercepts_ = [X[:5].T.copy(), X[:5, :1].copy()], [np.ones(5), np.ones(1)]
        vars(model).update(n_layers_=3, n_features_in_=4, out_activation_="logistic", t_=0)
        vars(model).update(best_loss_=np.inf, loss_curve_=[], _no_improvement_count=0)
        model.partial_fit(X, Y > 0, classes=[False, True])
    assert_allclose(*map(flatten_weights, models), rtol=1e-10)


@pytest.mark.parametrize("options", [None, {"clip_norm": 5}])
def test_grid_search_over_one_solver_option(options):
    original_options = copy.copy(options)
    pipeline = make_pipeline(MLPRegressor(solver="adamw", solver_options=options, **ARGUMENTS))
    grid = {"mlpregressor__solver_options__weight_decay": [0.0, 50.0]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
    optimizer = search.best_estimator_[0].optimizer_
    assert [optimizer.groups[0].weight_decay] == list(search.best_params_.values())
    assert optimizer.clip_norm == (5 if options else None)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    pipeline.set_params(**search.best_params_)
    assert options == original_options


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fit_that_skips_every_step_raises():
    with pytest.raises(ValueError, match="skipped every step"):
        MLPRegressor(solver_options={"nonfinite": "skip"}, **ARGUMENTS).fit(1e200 * X, Y)
