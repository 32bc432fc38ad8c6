"""`opt.state`, `reset` and `rebind`."""

import numpy as np
import pytest

import fastopt
from fastopt import Group
from reference import compute_state_fingerprint, run_steps
from rule_table import parametrize_every_rule

every_format = pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])


def test_state_is_live_and_writable():
    opt = fastopt.Momentum({"w": np.zeros(2), "layers": [np.zeros(1)]}, 1.0, 0.5)
    entry, grads = opt.state["w"], {"w": [1.0, 2.0], "layers": None}
    buffer = entry["momentum_buffer"]
    opt.step(grads)
    assert buffer.tolist() == [1, 2]
    assert (entry["step"], opt.state["layers"][0]["step"]) == (1, 0)
    buffer[0] = 0
    entry["momentum_buffer"] *= 2
    entry["step"] = 7
    opt.step(grads)
    assert opt.params["w"].tolist() == [-2, -6]
    assert entry["step"] == 8
    with pytest.raises(KeyError, match="exp_avg"):
        entry["exp_avg"] = 0
    with pytest.raises(ValueError, match="must be finite"):
        entry["momentum_buffer"] = np.nan


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_low_precision_state_is_read_only_and_assignable(state_dtype):
    opt = fastopt.Momentum(np.zeros(3), 1.0, 1.0, state_dtype=state_dtype)
    opt.state["momentum_buffer"] = [1, -2, 0]
    with pytest.raises(ValueError, match="read-only"):
        opt.state["momentum_buffer"][0] = 5
    opt.step(np.zeros(3))
    opt.state["momentum_buffer"] = [1, -2, 0]
    np.testing.assert_allclose(opt.state["momentum_buffer"], [1, -2, 0], 1e-4)


@parametrize_every_rule
@every_format
def test_reset_optimizer_matches_new_optimizer(case, state_dtype):
    reset_opt = run_steps(
        case([np.zeros((3, 20)), np.zeros(2, np.float32)], ema_decay=0.5, state_dtype=state_dtype), 3
    )
    average = reset_opt.ema_params[0]
    reset_opt.reset()
    new = case([param.copy() for param in reset_opt.params], ema_decay=0.5, state_dtype=state_dtype)
    assert compute_state_fingerprint(run_steps(reset_opt, 2)) == compute_state_fingerprint(run_steps(new, 2))
    assert (average == new.ema_params[0]).all()


@parametrize_every_rule
@every_format
def test_rebind_handles_unchanged_grown_added_and_removed_params(case, state_dtype, rng):
    options = {"ema_decay": 0.5, "state_dtype": state_dtype}
    params = {"kept": np.ones(3), "grown": np.ones((2, 9)), "dropped": np.ones(1)}
    opt, unchanged_opt = (
        case(params, **options),
        case({name: params[name].copy() for name in ("kept", "grown")}, **options),
    )
    new_opt = case(np.ones(4), **options)
    for _ in range(3):
        grads = {name: rng.standard_normal(param.shape) for name, param in params.items()}
        opt.step(grads)
        unchanged_opt.step({name: grads[name] for name in unchanged_opt.params})
    params = {"new": np.ones(4), "grown": np.vstack([params["grown"], np.ones(9)]), "kept": params["kept"]}
    opt.rebind(params)
    assert (opt.step_count, opt.state["new"]["step"], opt.state["grown"]["step"]) == (3, 0, 3)
    assert (opt.ema_params["grown"][2] == 1).all()
    grads = {name: rng.standard_normal(param.shape) for name, param in params.items()}
    opt.step(grads)
    unchanged_opt.step({"kept": grads["kept"], "grown": grads["grown"][:2]})
    new_opt.step(grads["new"])
    assert (params["kept"] == unchanged_opt.params["kept"]).all()
    assert (params["new"] == new_opt.params).all()
    np.testing.assert_allclose(
        params["grown"][:2], unchanged_opt.params["grown"], 1e-5 if state_dtype == "int8" else 0
    )


def test_rebind_preserves_leading_state_after_resize_or_dtype_change():
    opt = fastopt.Momentum(w := np.zeros(3))
    opt.step([1.0, 2.0, 3.0])
    w.resize(4, refcheck=False)
    opt.rebind(w)
    assert opt.state["momentum_buffer"].tolist() == [1, 2, 3, 0]
    opt.rebind(np.zeros(2, np.float32))
    assert opt.state["momentum_buffer"].tolist() == [1, 2]
    opt.rebind(np.zeros((2, 1)))
    assert (opt.state["step"], opt.state["momentum_buffer"].any()) == (0, False)


def test_rebind_preserves_current_group_settings():
    a, b, c = np.zeros((3, 1))
    opt = fastopt.SGD({"a": Group(a, lr=2.0), "b": b}, 1.0)
    opt.groups[0].lr = 3.0
    opt.rebind(opt.params | {"c": c})
    assert [group.lr for group in opt.groups] == [3, 1]
    opt.rebind({"a": Group(a, lr=2.0, weight_decay=0.5), "b": b, "c": Group(c, lr=5.0)})
    assert [(group.lr, group.weight_decay) for group in opt.groups] == [(3, 0.5), (1, 0), (5, 0)]
    opt.step({"a": [1], "b": [1], "c": [1]})
    assert [a, b, c] == [-3, -1, -5]


def test_failed_rebind_changes_nothing():
    opt = run_steps(fastopt.Adam([np.zeros(3)], bounds=(np.zeros(3), None)), 2)
    before = compute_state_fingerprint(opt)
    for params in ([np.zeros(3, int)], [np.zeros(4)], [Group(np.zeros(3), clip_norm=1.0)], []):
        with pytest.raises((TypeError, ValueError)):
            opt.rebind(params)
    assert compute_state_fingerprint(opt) == before


def test_state_containers_are_read_only():
    opt = fastopt.Adam({"layers": [np.zeros(1)]})
    assert opt.state is opt.state  # or a loop over `opt.state[i]` would be quadratic
    for container, key in [(opt.state, "layers"), (opt.state["layers"], 0)]:
        with pytest.raises(TypeError, match="does not support item assignment"):
            container[key] = {}
    opt.rebind({"other": np.zeros(1)})
    assert list(opt.state) == ["other"]


@pytest.mark.parametrize("rows", [2, 6])
def test_rebind_resets_soap_state_of_resized_matrix(rows):
    opt = run_steps(fastopt.SOAP([np.ones((4, 3)), np.ones(4)]), 3)
    opt.rebind([np.ones((rows, 3)), np.ones(rows)])
    assert [entry["step"] for entry in opt.state] == [0, 3]
    new_opt = fastopt.SOAP(np.ones((rows, 3)))
    for grad in np.random.default_rng(0).standard_normal((3, rows, 3)):
        opt.step([grad, None])
        new_opt.step(grad)
    assert (opt.params[0] == new_opt.params).all()


def test_rebind_initializes_asgd_average_from_new_elements():
    opt = run_steps(fastopt.ASGD(np.ones(1), lr=0.0, t0=0), 9)
    opt.rebind(np.array([1.0, 5.0]))
    assert run_steps(opt, 2).state["ax"].tolist() == [1, 5]


def create_trained_table(rule=fastopt.Adam, **options):
    params = {"table": np.random.default_rng(0).standard_normal((4, 8)), "bias": np.zeros(2)}
    opt = rule(params, ema_decay=0.5, **options)
    for grad in np.random.default_rng(1).standard_normal((3, 4, 8)):
        opt.step({"table": grad, "bias": [1.0, 2.0]})
    return params, opt


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: np.delete(table, 0, axis=0),
        lambda table: np.delete(table, 3, axis=1),
        lambda table: table[1:].astype(np.float32),
        lambda table: table[1:] / 2,
        lambda table: np.insert(table, 0, 0.0, axis=0),
        lambda table: np.insert(table, 2, 0.0, axis=1),
        lambda table: np.vstack([table[1:], np.ones((3, 8))]),
        lambda table: np.vstack([table[1:], np.ones((1, 8))]),
        lambda table: table[:, ::-1].copy(),
    ],
)
def test_rebind_raises_if_rows_may_have_moved(edit):
    params, opt = create_trained_table()
    before = compute_state_fingerprint(opt)
    with pytest.raises(ValueError, match=r"params\['table'\] of shape \(4, 8\).*indices="):
        opt.rebind(params | {"table": edit(params["table"])})
    assert compute_state_fingerprint(opt) == before


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 0], [0, 1, 2, 0]])
def test_rebind_needs_no_indices_for_a_duplicated_row(rows):
    params, opt = create_trained_table()
    expected = opt.state["table"]["exp_avg"].copy()
    opt.rebind(params | {"table": params["table"][rows]})
    np.testing.assert_array_equal(opt.state["table"]["exp_avg"][:4], expected)


def test_rebind_raises_if_equal_rows_hide_which_one_was_deleted():
    opt = fastopt.Lion(np.zeros((3, 1)))
    opt.step([[1.0], [2.0], [3.0]])
    with pytest.raises(ValueError, match="indices="):
        opt.rebind(opt.params[1:])


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_rebind_needs_no_indices_for_a_truncated_array(dtype):
    params, opt = create_trained_table()
    expected = opt.state["table"]["exp_avg"][:3, :5].copy()
    opt.rebind(params | {"table": params["table"][:3, :5].astype(dtype)})
    np.testing.assert_allclose(opt.state["table"]["exp_avg"], expected, 1e-7)


@parametrize_every_rule
@pytest.mark.parametrize(
    "index", [[1, 2, 3], [3, 0, 0, 1], np.array([False, True, False, True]), np.s_[1:], np.s_[::-1, [7, 2]]]
)
def test_state_follows_the_rows_given_by_indices(case, index, rng):
    (params, opt), (expected_params, expected) = create_trained_table(case), create_trained_table(case)
    params["table"] = params["table"][index].copy()
    opt.rebind(params, indices={"table": index})
    grad = rng.standard_normal((4, 8))
    opt.step({"table": grad[index], "bias": None})
    expected.step({"table": grad, "bias": None})
    np.testing.assert_array_equal(params["table"], expected_params["table"][index])
    np.testing.assert_array_equal(opt.ema_params["table"], expected.ema_params["table"][index])


@every_format
def test_none_and_missing_indices_mark_new_rows(state_dtype):
    params, opt = create_trained_table(state_dtype=state_dtype)
    old = opt.state["table"]["exp_avg"].copy()
    opt.rebind(params | {"table": np.ones((4, 8))}, indices=[[None, 2, 0], None])
    np.testing.assert_allclose(opt.state["table"]["exp_avg"], [0 * old[0], old[2], old[0], 0 * old[0]], 1e-6)
    assert (opt.ema_params["table"][[0, 3]] == 1).all()


def test_factored_state_is_reindexed_along_its_own_axis():
    params, opt = create_trained_table(fastopt.Adafactor)
    old = {name: opt.state["table"][name].copy() for name in ("row_var", "col_var")}
    opt.rebind(params | {"table": params["table"][1:, ::2]}, indices={"table": np.s_[1:, ::2]})
    np.testing.assert_array_equal(opt.state["table"]["row_var"], old["row_var"][1:])
    np.testing.assert_array_equal(opt.state["table"]["col_var"], old["col_var"][:, ::2])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"table": [4]}, "index 4, outside"),
        ({"table": [-1]}, "index -1, outside"),
        ({"table": [0.5]}, "must be a slice"),
        ({"table": [True]}, "mask of length 4"),
        ({"table": [0] * 5}, "selects 5 indices"),
        ({"table": np.s_[:, :, :]}, "cannot map"),
        ({"tabel": [0]}, "has the key 'tabel'"),
        ({"new": [0]}, "is new"),
        (np.arange(3), "must be a dict"),
    ],
)
def test_invalid_indices_change_nothing(indices, message):
    params, opt = create_trained_table()
    before = compute_state_fingerprint(opt)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        opt.rebind(params | {"new": np.zeros(1)}, indices)
    assert compute_state_fingerprint(opt) == before


def test_state_follows_arrays_that_move_within_a_list():
    layers = [np.zeros(1) for _ in range(3)]
    opt = fastopt.Momentum(layers)
    opt.step([[1.0], [2.0], [3.0]])
    for edit, expected in [
        (lambda: layers.pop(0), [2, 3]),
        (lambda: layers.insert(0, np.zeros(1)), [0, 2, 3]),
        (layers.reverse, [3, 2, 0]),
    ]:
        edit()
        opt.rebind(layers)
        assert [entry["momentum_buffer"].item() for entry in opt.state] == expected
