"""A float64 reference for the shared options, and helpers that compare optimizers."""

import math

import numpy as np

from fastopt import RowGrad
from plain_numpy import PlainOptimizer

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


class Reference(PlainOptimizer):
    def __init__(self, case, params, **options):
        super().__init__(
            case.rule, [np.array(param, float) for param in params], **{**case.settings, **options}
        )
        self.max_gradients = [math.sqrt(np.finfo(param.dtype).max) for param in params]
        self.averages = [param.copy() for param in self.params]
        self.step_count = self.skipped_steps = 0
        self.grad_norm = None

    def step(self, grads, grad_scale=1.0):
        """Return whether fastopt must raise FloatingPointError."""
        settings = self.settings
        dense = {
            index: self._densify_gradient(index, grad_values, grad_scale)
            for index, grad_values in enumerate(grads)
            if grad_values is not None
        }
        is_finite = {
            index: np.abs(grad_values) <= self.max_gradients[index]
            for index, (grad_values, _) in dense.items()
        }
        has_nonfinite = not all(mask.all() for mask in is_finite.values())
        if has_nonfinite and (settings.nonfinite == "skip" or settings.clip_norm):
            self.skipped_steps += settings.nonfinite == "skip"
            return settings.nonfinite == "raise"
        if not has_nonfinite:
            self.grad_norm = math.sqrt(
                sum(np.sum(grad_values * grad_values) for grad_values, _ in dense.values())
            )
        lr = settings.lr(self.step_count) if callable(settings.lr) else settings.lr
        for index, (grad_values, is_selected) in dense.items():
            grad_values = np.where(is_finite[index], grad_values, 0)
            if settings.clip_norm:
                grad_values = grad_values * min(1, settings.clip_norm / (self.grad_norm + 1e-6))
            if settings.clip_value:
                grad_values = np.clip(grad_values, -settings.clip_value, settings.clip_value)
            self._step_masked(
                is_selected & is_finite[index], index, -grad_values if settings.maximize else grad_values, lr
            )
        if settings.ema_decay is not None:
            for index, (param, average) in enumerate(zip(self.params, self.averages, strict=True)):
                next_average = settings.ema_decay * average + (1 - settings.ema_decay) * param
                np.copyto(average, next_average, where=is_finite.get(index, True))
        self.step_count += 1
        return has_nonfinite

    def _densify_gradient(self, index, grad, scale):
        if not isinstance(grad, RowGrad):
            return np.array(grad, float) * scale, True
        dense, is_selected = np.zeros_like(self.params[index]), np.zeros(self.params[index].shape, bool)
        np.add.at(dense, grad.indices, grad.values)
        is_selected[grad.indices] = True
        return dense * scale, is_selected

    def _step_masked(self, mask, index, grad_values, lr):
        settings, param, state = self.settings, self.params[index], self.states[index]
        param_before = param.copy()
        state_before = {name: np.copy(value) for name, value in state.items()}
        self.step_one(index, grad_values, lr)
        if settings.bounds:
            np.clip(param, *settings.bounds, out=param)
        np.copyto(param, param_before, where=~mask)
        for name in state.keys() - {"product"}:
            initial_value = settings.initial_accumulator_value if name == "sum" else 0
            state[name] = np.where(mask, state[name], state_before.get(name, initial_value))


def assert_close(actual, expected, tolerance=None):
    """Compare lists of arrays, each relative to its largest element."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        scale = max(1e-30, np.abs(expected_array).max(initial=0))
        np.testing.assert_allclose(
            actual_array, expected_array, 0, (tolerance or TOLERANCE[actual_array.dtype.name]) * scale
        )


def compute_state_fingerprint(opt):
    """Return the parameters and state of an optimizer as a value that compares bit for bit."""

    def to_comparable(item):
        if isinstance(item, dict):
            return {key: to_comparable(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [to_comparable(value) for value in item]
        return item.tobytes() if isinstance(item, np.ndarray) else item

    return to_comparable([opt.params, opt.state_dict()])


def create_random_arrays(rng, shapes, dtype="float64"):
    return [np.array(rng.standard_normal(shape), dtype) for shape in shapes]


def run_steps(opt, steps, seed=0, **step_options):
    """Step an optimizer over a list of arrays with seeded gradients, and return it."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        opt.step(
            [rng.standard_normal(param.shape).astype(param.dtype) for param in opt.params], **step_options
        )
    return opt
