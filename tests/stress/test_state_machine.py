"""Random operation sequences on one optimizer, checked after every operation.

It must stay close to the NumPy reference, and bitwise equal to a baseline optimizer that has contiguous
arrays, one thread and the baseline SIMD level, and is never saved or copied.
"""

import copy
import pickle
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import fastopt
from fastopt import Group, RowGrad, _kernels, schedules
from fastopt._kernels.common.cpu import supported_levels
from reference import Reference, compute_state_fingerprint, create_random_arrays
from rule_table import CASES

SETTINGS = {
    "lr": [0.0, 1e-3, 0.02, schedules.Warmup(schedules.Cosine(0.02, 20), 2)],
    "nonfinite": ["raise", "skip"],
    "clip_norm": [None, 0.5, 30.0],
    "clip_value": [None, 0.4],
    "maximize": [False, True],
    "weight_decay": [0.0, 0.05],
    "decoupled_weight_decay": [False, True],
    "bounds": [None, (-1.0, 1.5), (None, 0.5)],
    "ema_decay": [None, 0.0, 0.9],
}
RULE_SETTINGS = {"betas": [(0.5, 0.8), (0.9, 0.99)], "eps": [1e-6, 0.01], "alpha": [0.8], "rho": [0.8]}
TOLERANCE = {"float32": 2e-5, "float64": 1e-10}

seeds, dtypes = st.integers(0, 2**16), st.sampled_from(["float32", "float64"])
shapes = st.lists(st.integers(0, 7), max_size=4).map(tuple) | st.sampled_from(
    [(63,), (257,), (1100,), (3, 300), (70, 131), (270, 260)]
)
changes = st.sampled_from(
    [(name, value) for name, values in (SETTINGS | RULE_SETTINGS).items() for value in values]
)


def copy_with_random_layout(values, rng):
    """Return a copy with random axis order, gaps, directions and alignment."""
    order = rng.permutation(values.ndim) if rng.random() < 0.6 else np.arange(values.ndim)
    steps = rng.choice([1, -1, 2, -3], values.ndim) if rng.random() < 0.5 else [1] * values.ndim
    shape = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = rng.choice([0, 0, 8, 3])
    memory = np.zeros(offset + int(np.prod(shape)) * values.itemsize, np.uint8)
    base = np.ndarray(shape, values.dtype, memory, offset)
    view = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


def create_gradient(param, kind, rng):
    if kind == "none":
        return None
    if kind == "rows" and param.ndim and len(param):
        indices = rng.integers(len(param), size=rng.integers(6))
        return RowGrad(indices, *create_random_arrays(rng, [param[indices].shape], param.dtype))
    (grad,) = create_random_arrays(rng, [param.shape], rng.choice(["f4", "f8", param.dtype.str]))
    if kind == "bad" and grad.size:
        grad.flat[rng.integers(grad.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return grad


class Model:
    """The NumPy reference and the baseline optimizer."""

    def __init__(self, case, values, options):
        with mock.patch.object(_kernels, "level", "baseline"):
            self.baseline = case([value.copy() for value in values], **options)
        self.reference = Reference(case, values, **options)

    def step(self, grads, scale):
        fastopt.set_num_threads(1)
        self.raised = self.reference.step(grads, scale)
        with self.expect_same_outcome():
            self.baseline.step(grads, grad_scale=scale)

    def read_state(self):
        """Apply the deferred EMA updates, whose rounding depends on when they are read."""
        self.baseline.state_dict()

    def expect_same_outcome(self):
        return pytest.raises(FloatingPointError) if self.raised else nullcontext()

    def set_hyperparameter(self, name, value):
        if name == "ema_decay" and self.reference.settings.ema_decay is None:
            self.reference.averages = copy.deepcopy(self.reference.params)
        setattr(self.baseline, name, value)
        setattr(self.reference.settings, name, value)


class OptimizerStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.threads = tempfile.TemporaryDirectory(), fastopt.get_num_threads()
        self.history, self.saves = [], []

    def teardown(self):
        self.directory.cleanup()
        fastopt.set_num_threads(self.threads)

    @initialize(
        case=st.sampled_from(CASES),
        arrays=st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=3),
        options=st.fixed_dictionaries(
            {}, optional={name: st.sampled_from(values) for name, values in SETTINGS.items() if name != "lr"}
        ),
        state_dtype=st.sampled_from([None, None, "bfloat16"]),
        level=st.sampled_from(supported_levels()),
        seed=seeds,
    )
    def build(self, case, arrays, options, state_dtype, level, seed):
        rng = np.random.default_rng(seed)
        self.case, self.options = case, {**options, "state_dtype": state_dtype}
        self.values = [create_random_arrays(rng, [shape], dtype)[0] for shape, dtype in arrays]
        self.model = Model(case, self.values, self.options)
        with mock.patch.object(_kernels, "level", level):
            self.opt = case(
                Group([copy_with_random_layout(value, rng) for value in self.values]), **self.options
            )

    def apply_to_model(self, method, *arguments):
        self.history.append((method, arguments))
        method(self.model, *arguments)

    @rule(
        kinds=st.lists(
            st.sampled_from(["dense"] * 5 + ["rows", "rows", "none", "bad"]), min_size=3, max_size=3
        ),
        count=st.integers(1, 4),
        scale=st.sampled_from([1.0, 0.25, -3.0]),
        zero_grad=st.booleans(),
        threads=st.integers(1, 3),
        seed=seeds,
    )
    def step(self, kinds, count, scale, zero_grad, threads, seed):
        rng = np.random.default_rng([seed, len(self.history)])
        for _ in range(count):
            grads = [create_gradient(p, kind, rng) for p, kind in zip(self.values, kinds, strict=False)]
            self.apply_to_model(Model.step, grads, scale)
            originals = [getattr(g, "values", g) for g in grads]
            buffers = [
                None if values is None else copy_with_random_layout(values, rng) for values in originals
            ]
            actual = [
                RowGrad(g.indices, buffer) if isinstance(g, RowGrad) else buffer
                for g, buffer in zip(grads, buffers, strict=True)
            ]
            fastopt.set_num_threads(threads)
            with self.model.expect_same_outcome():
                self.opt.step(actual, grad_scale=scale, zero_grad=zero_grad)
            np.testing.assert_equal(self.opt.grad_norm, self.model.baseline.grad_norm)
            for buffer, values in zip(buffers, originals, strict=True):
                if values is not None:
                    np.testing.assert_array_equal(buffer, 0 if zero_grad else values)

    @rule(last=st.sampled_from([np.ones((9, 1)), "text", RowGrad([-1], [0.0]), 1j]))
    def step_with_invalid_last_gradient(self, last):
        with pytest.raises((ValueError, TypeError, IndexError), match="grads"):
            self.opt.step([*map(np.ones_like, self.values[:-1]), last])

    @rule(change=changes, through_group=st.booleans())
    def set_hyperparameter(self, change, through_group):
        name, value = change
        if hasattr(self.model.reference.settings, name):
            setattr(self.opt.groups[0] if through_group else self.opt, name, value)
            self.apply_to_model(Model.set_hyperparameter, name, value)

    @rule(name=st.sampled_from(list(SETTINGS)), value=st.sampled_from([-1, np.nan, "many"]))
    def set_invalid_value(self, name, value):
        with pytest.raises((ValueError, TypeError), match=name):
            setattr(self.opt, name, value)

    @rule()
    def save(self):
        path = Path(self.directory.name, str(len(self.saves)))
        self.opt.save(path)
        self.saves.append((path, self.opt.state_dict(), copy.deepcopy(self.opt.params), list(self.history)))

    @precondition(lambda self: self.saves)
    @rule(seed=seeds, from_file=st.booleans(), into_new=st.booleans())
    def load(self, seed, from_file, into_new):
        rng = np.random.default_rng(seed)
        path, state_dict, values, history = self.saves[seed % len(self.saves)]
        if into_new:
            self.opt = self.case.rule(
                [copy_with_random_layout(value, rng) for value in self.values], ema_decay=0.3
            )
        if from_file:
            self.opt.load(path)
        else:
            self.opt.load_state_dict(state_dict)
            for param, value in zip(self.opt.params, values, strict=True):
                param[...] = value
        self.model, self.history = Model(self.case, self.values, self.options), []
        for method, arguments in history:
            self.apply_to_model(method, *arguments)

    @rule(protocol=st.sampled_from([None, 2, 5]))
    def copy(self, protocol):
        self.opt = pickle.loads(pickle.dumps(self.opt, protocol)) if protocol else copy.deepcopy(self.opt)

    @invariant()
    def check_against_model(self):
        opt, reference = self.opt, self.model.reference
        self.apply_to_model(Model.read_state)
        assert compute_state_fingerprint(opt) == compute_state_fingerprint(self.model.baseline)
        assert (opt.step_count, opt.skipped_steps) == (reference.step_count, reference.skipped_steps)
        if opt.state_dtype:  # The reference does not round its state.
            return
        tolerance = max(TOLERANCE[value.dtype.name] for value in self.values)  # clip_norm couples them.
        pairs = [*zip(opt.params, reference.params, strict=True)]
        pairs += zip(opt.ema_params or [], reference.averages, strict=False)
        for actual, expected in pairs:
            # In float32, a few elements in a million divide by a sum that cancels, or take its sign.
            outliers = (actual.size + 950) // 1000 if tolerance == TOLERANCE["float32"] else 0
            assert np.count_nonzero(~np.isclose(actual, expected, tolerance, tolerance)) <= outliers


TestOptimizerStateMachine = pytest.mark.slow(OptimizerStateMachine.TestCase)
