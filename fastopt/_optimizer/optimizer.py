"""`Optimizer`, the base class of all optimizers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastopt._core import dtypes
from fastopt._core.parameter_state import ParameterState
from fastopt._core.rebinding import rebind
from fastopt._core.rule import Rule
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._core.tree import Tree
from fastopt._core.validation import Check
from fastopt._optimizer.groups import HyperparameterDescriptor, Hyperparameters, ParamGroup, ParamGroups
from fastopt._optimizer.persistence import Persistence


class Optimizer(Persistence, Hyperparameters, Rule):
    """The base class of every optimizer.

    The first argument, `params`, is a float or complex array of any shape and layout, or containers of them,
    nested up to 64 deep and optionally inside [`Group`][fastopt.Group]s. The optimizer updates these
    arrays in place, and notices when a container gets a new one. `lr` is a number or a function of
    `step_count`. Every hyperparameter and [option][fastopt.Options] is a validated attribute that can change
    between steps.

    Examples:
        >>> params = {"w": np.array([1.0, -2.0])}
        >>> opt = fastopt.SGD(params, lr=0.5)
        >>> opt.step({"w": [1.0, 1.0]})
        >>> opt.lr = 0.25
        >>> opt.step({"w": [2.0, 2.0]})
        >>> params
        {'w': array([ 0., -3.])}
    """

    # The tree's paths and the value of `state`, cached so that `opt.state[i]` takes constant time.
    _entries: tuple[list[str] | None, Any] = None, None

    @classmethod
    def _declare_hyperparameters(cls, validators: Mapping[str, Check], defaults: Mapping[str, Any]) -> None:
        super()._declare_hyperparameters(validators, defaults)
        # A __getattr__ would slow down every attribute lookup, including that of `step`.
        for name in cls._validators:
            if not isinstance(getattr(cls, name, None), HyperparameterDescriptor):
                if hasattr(cls, name):
                    raise TypeError(
                        f"{cls.__name__} cannot define the hyperparameter {name}; pass it to __init__"
                    )
                setattr(cls, name, HyperparameterDescriptor(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._validators:
            self._set_hyperparameter(name, value)
        elif name.startswith("_") or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        elif type(self).__module__.partition(".")[0] == "fastopt":
            self._check_name(name, AttributeError)
        else:
            raise AttributeError(
                f"{name!r} is not a hyperparameter of {type(self).__name__}; to add a custom attribute, "
                f"declare it in the class, as in `{name} = None`"
            )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _initialize(self, params: Any, /, **hyperparameters: Any) -> None:
        """Flatten `params`, validate the hyperparameters and options, and allocate the state."""
        self._state = State(type(self), Tree(params))
        self._state.initialize(hyperparameters)

    def step(self, grads: Any, *, grad_scale: float = 1.0, zero_grad: bool = False) -> None:
        """Update the parameters in place. Everything is validated before anything is written.

        Args:
            grads: Gradients in the structure of `params`; dicts match by key. Each is an array-like of its
                parameter's shape, a [`RowGrad`][fastopt.RowGrad], a [`ProductGrad`][fastopt.ProductGrad],
                or None to skip that parameter.
            grad_scale: A factor for every gradient, as for loss scaling or averaging.
            zero_grad: Clear the gradient arrays and sums of `ProductGrad`s, even if they are not finite.

        Raises:
            FloatingPointError: A gradient is not finite; see `nonfinite`.
        """
        if self._detached_error:
            self._check_attached()
        self._state.engine.step(grads, grad_scale, zero_grad)

    @property
    def params(self) -> Any:
        """The parameters, in the structure that `step` takes."""
        with self._state.lock:
            self._state.sync_replaced_params()
            return self._state.tree.params()

    @property
    def state(self) -> Any:
        """The live state, in the structure of `params`, as in `opt.state["w"]["exp_avg"]`.

        Each parameter has a mapping of its `step` and its arrays, named as in torch. Edit an array in place,
        or assign values to it. An array in a low-precision `state_dtype` is returned as a read-only float32
        copy. The lists and dicts around the mappings are read-only; use `reset` to clear the state.
        """
        state, tree = self._state, self._state.tree
        if self._entries[0] is not tree.paths:  # `rebind` replaces this list.
            entries = [ParameterState(state, index) for index in range(len(tree.arrays))]
            self._entries = tree.paths, tree.rebuild(entries, read_only=True)
        return self._entries[1]

    def reset(self) -> None:
        """Reinitialize the state and the step counts, keeping the parameters and hyperparameters."""
        with self._state.lock:
            self._state.reset()

    def rebind(self, params: Any, indices: Any = None) -> None:
        """Continue with a model that has changed, matching its arrays to the current ones by path.

        A matched array keeps its state, and its group unless a `Group` says otherwise. That includes an array
        that has moved to another one's path, as after `del layers[0]`. An array that has grown or shrunk at
        its end keeps the leading part of its state. A new array gets new state, and a missing one is dropped.

        Args:
            params: The parameters, as for the constructor.
            indices: For arrays whose rows were deleted, inserted or reordered, the old index of each new row.
                It has the structure of `params`, where a dict may leave out keys. Each entry is a slice, a
                boolean mask of the kept rows, or integers, among which None marks a new row. Rows beyond the
                entry's length are new too. A tuple has one such entry for each axis, as `np.s_[:, kept]`.

        Raises:
            ValueError: An array has no entry in `indices`, but its values suggest that its rows have moved.

        Examples:
            >>> params = {"table": np.zeros(2)}
            >>> opt = fastopt.Momentum(params)
            >>> opt.step({"table": [1.0, 2.0]})
            >>> params["table"] = np.append(params["table"], 0.0)
            >>> opt.rebind(params)
            >>> opt.state["table"]["momentum_buffer"]
            array([1., 2., 0.])
            >>> params["table"] = np.delete(params["table"], 0)
            >>> opt.rebind(params, indices={"table": [1, 2]})
            >>> opt.state["table"]["momentum_buffer"]
            array([2., 0.])
        """
        with self._state.lock:
            rebind(self._state, params, indices)
            self._detached_error = None

    @property
    def ema_params(self) -> Any:
        """The exponential moving averages, in the structure of `params`, or None without any `ema_decay`.

        The arrays are live views, except that a parameter that has been stepped by a lazy `RowGrad` gets a
        read-only copy. A parameter whose group has no `ema_decay` is returned itself.
        """
        state = self._state
        if all(settings.ema_decay is None for settings in state.settings):
            return None
        with state.lock:
            state.flush_pending_updates()
            return state.tree.rebuild(
                [
                    dtypes.view_like_parameter(state.lazy_ema.read(state, index), param)
                    if EMA in state.operands[index]
                    else param
                    for index, param in enumerate(state.tree.arrays)
                ]
            )

    @property
    def groups(self) -> Sequence[ParamGroup]:
        """The parameter groups, in order of appearance in `params`."""
        return ParamGroups(self)

    @property
    def step_count(self) -> int:
        """The number of steps taken, excluding skipped ones. Schedules are evaluated at this count."""
        return self._state.engine.step_count

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has skipped."""
        return int(self._state.engine.counts[1])

    @property
    def grad_norm(self) -> float | None:
        """The last step's joint L2 norm, after `grad_scale` and before clipping.

        It is None unless `clip_norm` or `nonfinite="skip"` is set. `clip_norm=math.inf` only measures.
        """
        return self._state.engine.grad_norm
