"""The schedule-free optimizers.

The paper has three sequences: the base iterate `z`, its average `x`, and their interpolation `y`, at which
gradients are evaluated. The parameter holds `y` and the state holds the offset `x - y`, from which `z`
follows. The offset starts at zero, so weights may be loaded after the optimizer is constructed.
"""

import zlib
from functools import cached_property
from math import sqrt
from typing import Annotated, Any, Unpack

import numpy as np

from fastopt._core import dtypes, validation
from fastopt._core.dtypes import COMPENSATION, Array
from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.slots import Call
from fastopt._core.validation import Betas, Checked, Decay, LearningRate, NonNegative, Positive
from fastopt._kernels.engine.engine import commit_calls, copy_if_changed
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_weight_decay_constants, get_adam_min_eps
from fastopt.rules._restrictions import check_averaging_options, disallow_row_updates

NonNegativeInteger = Annotated[int, Checked(validation.make_integer_check(0))]

OFFSET = "average_offset"
TRAIN_WEIGHTS = "train_point"  # A copy of `y` that exists only in eval mode.
SLOTS = {OFFSET: Slot(exact=True), TRAIN_WEIGHTS: Slot(exact=True, transient=True)}
SCALAR_STATE = {"weight_sum": 0.0, "lr_max": 0.0, "evaluating": 0.0, "last_momentum": 0.0}
EVALUATING_COLUMN = list(SCALAR_STATE).index("evaluating")


class ScheduleFree(Optimizer):
    """The base of the schedule-free optimizers, which switches between training and evaluation weights."""

    _kernel = "schedule_free"
    _scalar_state = SCALAR_STATE
    _supports_row_updates = staticmethod(disallow_row_updates)

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        check_averaging_options("a schedule-free optimizer", settings)

    @property
    def training(self) -> bool:
        """Whether the parameters hold the training weights, at which gradients are evaluated."""
        return not self._state.engine.scalar_state[:, EVALUATING_COLUMN].any()

    def eval(self) -> None:
        """Write the averaged weights into the parameters, for validation or inference.

        Weights that an earlier `eval` produced and that were copied back in train mode are kept, and training
        restarts from them. Any other edit in train mode shifts the average by the same amount.
        """
        self._switch_mode(evaluating=True)

    def train(self) -> None:
        """Restore the training weights. Weights that were assigned in eval mode become the new average."""
        self._switch_mode(evaluating=False)

    def _switch_mode(self, evaluating: bool) -> None:
        state = self._state
        with state.lock:
            state.engine.check_not_stepping()
            modes = state.engine.scalar_state[:, EVALUATING_COLUMN]
            indices = np.flatnonzero(modes != evaluating).tolist()
            if not indices:
                return
            state.flush_pending_updates()
            state.engine.check_parameters(indices, True)
            set_modes = (modes.__setitem__, indices, evaluating)
            if evaluating:
                commit_calls([*self._prepare_eval_mode(indices), set_modes])
                self._record_evaluation_checksums(indices)
            else:
                self._record_evaluation_checksums(indices)  # Weights may have been assigned in eval mode.
                commit_calls([*self._prepare_train_mode(indices), set_modes])

    def _prepare_eval_mode(self, indices: list[int]) -> list[Call]:
        state = self._state
        restored_indices = set(self._find_restored_parameters(indices))
        calls: list[Call] = []
        for index in indices:
            train_weights, offset = state.get_param_values(index).copy("K"), state.arrays[index][OFFSET]
            if index in restored_indices:
                calls.append((offset.fill, 0))
            else:
                calls += self._prepare_assignment(index, train_weights + offset)
            calls.append(
                (state.arrays.__setitem__, index, {**state.arrays[index], TRAIN_WEIGHTS: train_weights})
            )
        return calls

    def _prepare_train_mode(self, indices: list[int]) -> list[Call]:
        state = self._state
        calls: list[Call] = []
        for index in indices:
            calls += self._prepare_assignment(index, self._compute_train_weights(index))
            arrays = {name: array for name, array in state.arrays[index].items() if name != TRAIN_WEIGHTS}
            calls.append((state.arrays.__setitem__, index, arrays))
        return calls

    def _prepare_assignment(self, index: int, values: Array) -> list[Call]:
        """Return the calls that write `values`, given in the compute dtype, to a parameter."""
        rounded, compensation = self._round_to_param_dtype(index, values)
        calls: list[Call] = [(copy_if_changed, self._state.tree.real_views[index], rounded)]
        if COMPENSATION in self._state.arrays[index]:
            calls.append((copy_if_changed, self._state.arrays[index][COMPENSATION], compensation))
        return calls

    @cached_property
    def _evaluation_checksums(self) -> dict[str, set[int]]:
        """The checksums of the values that each parameter has had in eval mode, by the parameter's path."""
        return {}

    def _record_evaluation_checksums(self, indices: list[int]) -> None:
        tree = self._state.tree
        for index in indices:
            checksums = self._evaluation_checksums.setdefault(tree.paths[index], set())
            checksums.add(_compute_checksum(tree.real_views[index]))

    def _find_restored_parameters(self, indices: list[int]) -> list[int]:
        """Return the parameters into which earlier evaluation weights were copied in train mode.

        Adding the offset to such a parameter would move it away from the weights that the user restored.
        """
        state, params = self._state, self._state.tree.real_views
        matches = [
            index
            for index in indices
            if _compute_checksum(params[index]) in self._evaluation_checksums.get(state.tree.paths[index], ())
        ]
        # An offset that rounding absorbs is kept, so that switching modes does not affect training.
        restored = [
            index
            for index in matches
            if not np.array_equal(
                params[index],
                self._round_to_param_dtype(
                    index, state.get_param_values(index) + state.arrays[index][OFFSET]
                )[0],
            )
        ]
        # A 16-bit or tiny array can return to an earlier value by chance, so it counts only beside a large
        # one, or if the whole model matches.
        has_large_match = any(params[index].itemsize > 2 and params[index].size > 3 for index in restored)
        return restored if has_large_match or len(matches) == len(indices) else []

    def _compute_train_weights(self, index: int) -> Array:
        """Return `y` in eval mode: the exact saved copy for each element that was not reassigned."""
        arrays, average = self._state.arrays[index], self._state.get_param_values(index)
        if (saved := arrays.get(TRAIN_WEIGHTS)) is None:
            return np.asarray(average - arrays[OFFSET])
        rounded, compensation = self._round_to_param_dtype(index, saved + arrays[OFFSET])
        is_unchanged = average == dtypes.decode_array(
            rounded, compensation if COMPENSATION in arrays else None
        )
        return saved if is_unchanged.all() else np.where(is_unchanged, saved, average - arrays[OFFSET])

    def _round_to_param_dtype(self, index: int, values: Array) -> tuple[Array, Array | None]:
        """Return `values` as the parameter stores them, and the compensation term for a 16-bit parameter."""
        dtype, values = self._state.tree.real_views[index].dtype, np.asarray(values)
        return dtypes.split_compensated(values, dtype) if dtype.itemsize == 2 else (values, None)


def _compute_checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


def _compute_averaging_scalars(
    settings: Settings,
    momentum: float,
    lr: float,
    step: int,
    weight_sum: float,
    lr_max: float,
    evaluating: float,
    last_momentum: float,
) -> dict[str, float]:
    if evaluating:
        raise RuntimeError(
            "the optimizer is in eval mode, as after eval() or fit; call opt.train() before the forward pass"
        )
    lr *= min(step / (settings.warmup_steps or 1), 1.0)
    lr_max = max(lr, lr_max)
    weight = step**settings.r * lr_max**settings.weight_lr_power
    weight_sum += weight
    average_weight = weight / weight_sum if weight_sum else 0.0
    # The stored offset is (1 - last_momentum) * (x - z), so a change of momentum must move neither x nor z.
    return {
        "step_size": lr * (1.0 - momentum * (1.0 - average_weight)),
        "offset_weight": (average_weight * momentum + (last_momentum - momentum)) / (1.0 - last_momentum),
        "offset_decay": (1.0 - average_weight) * ((1.0 - momentum) / (1.0 - last_momentum)),
        "offset_step_size": lr * (1.0 - average_weight) * (1.0 - momentum),
        "weight_sum": weight_sum,
        "lr_max": lr_max,
        "last_momentum": momentum,
    }


class ScheduleFreeSGD(ScheduleFree):
    """SGD that needs no schedule: it averages its iterates, and evaluates gradients near that average.

    ```text
    z -= lr * g                                 (z and x start at p)
    x += c * (z - x)                            c = w(t) / (w(1) + ... + w(t))
    p = momentum * x + (1 - momentum) * z       w(t) = t^r * (the highest lr so far)^weight_lr_power
    ```

    The weights to evaluate are `x`. `opt.eval()` writes them into the parameters, and `opt.train()` restores
    the training weights exactly. [`fit`][fastopt.fit], the estimators and `save` switch modes automatically.
    `lr` rises linearly over `warmup_steps`. This is the form of the `schedulefree` package. Paper: Defazio et
    al. (2024), *The road less scheduled*.

    Examples:
        >>> w = np.zeros(1)
        >>> opt = fastopt.ScheduleFreeSGD(w, lr=1.0)
        >>> opt.step([-1.0])
        >>> opt.step([-1.0])
        >>> opt.eval()
        >>> w
        array([1.5])
    """

    _slots = SLOTS

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1.0,
        momentum: Decay = 0.9,
        *,
        warmup_steps: NonNegativeInteger = 0,
        r: NonNegative = 0.0,
        weight_lr_power: NonNegative = 2.0,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            **options,
        )

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return compute_weight_decay_constants(settings) | dict.fromkeys(
            ("beta2", "one_minus_beta2", "rms_scale", "eps"), 0.0
        )

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int, *scalar_state: float) -> dict[str, float]:
        return _compute_averaging_scalars(settings, settings.momentum, lr, step, *scalar_state)


class ScheduleFreeAdamW(ScheduleFree):
    """[`ScheduleFreeSGD`][fastopt.ScheduleFreeSGD] with Adam's scaling, and `betas[0]` as its momentum.

    With `v` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    z -= lr * (g / (sqrt(v / c2) + eps) + weight_decay * p)
    ```

    Call `opt.eval()` before you use the model, and `opt.train()` to continue training.
    """

    _slots = {**SLOTS, "exp_avg_sq": Slot()}
    _option_defaults = {"decoupled_weight_decay": True}
    _get_min_eps = staticmethod(get_adam_min_eps)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 2.5e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        *,
        warmup_steps: NonNegativeInteger = 0,
        r: NonNegative = 0.0,
        weight_lr_power: NonNegative = 2.0,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            **options,
        )

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return compute_weight_decay_constants(settings) | {
            "beta2": settings.betas[1],
            "one_minus_beta2": 1.0 - settings.betas[1],
        }

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int, *scalar_state: float) -> dict[str, float]:
        scalars = _compute_averaging_scalars(settings, settings.betas[0], lr, step, *scalar_state)
        scalars["rms_scale"] = 1.0 / sqrt(1.0 - settings.betas[1] ** step)
        return scalars
