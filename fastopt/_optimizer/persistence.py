"""The methods of `Optimizer` that save, load, copy and share it.

Each method imports its module of `_serialization` on first use, which keeps `import fastopt` fast.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

from fastopt._core.rule import Rule
from fastopt._core.state import State

if TYPE_CHECKING:
    from fastopt._serialization.matching import Unmatched
    from fastopt._serialization.pickling import DetachedError


class Persistence(Rule):
    """State dicts, checkpoints, pickling and shared memory, and the train/eval mode that they preserve."""

    _state: State
    _detached_error: DetachedError = None

    def train(self) -> None:
        """Switch the parameters to the training weights. This affects only schedule-free optimizers."""

    def eval(self) -> None:
        """Switch the parameters to the evaluation weights. This affects only schedule-free optimizers."""

    @property
    def training(self) -> bool:
        """False between `eval` and `train` of a schedule-free optimizer, and otherwise True."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return copies of the state and hyperparameters, without the parameters.

        `state_dict()["state"]["params['w']"]` holds one parameter's `step` and arrays, named as in torch.
        bfloat16 state is converted to float32, and int8 state is returned as codes and scales.
        """
        from fastopt._serialization import snapshot

        with self._state.lock:
            return snapshot.create_snapshot(self._state, copy_arrays=True)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, strict: bool = True, keep: str | Iterable[str] = ()
    ) -> Unmatched:
        """Copy in the state and hyperparameters of an optimizer of the same class. See `load`.

        Raises:
            ValueError: The state does not match this optimizer, which is left unchanged.
        """
        from fastopt._serialization import loading

        with self._state.lock:
            keep = loading.validate_keep(self._state, keep)
            return loading.restore_snapshot(
                self._state, state_dict, "this state dict", strict=strict, keep=keep
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters, state and hyperparameters to an `.npz` file at exactly this path.

        The file is replaced atomically, so an interrupted save keeps the old one. A schedule-free
        optimizer stores its evaluation weights.
        """
        from fastopt._serialization import checkpoint

        with self._state.lock:
            if self._state.engine.shared and type(self).eval is not Persistence.eval:
                # Switching the shared parameters to eval mode would disturb the other processes.
                self._clone_optimizer(copy_params=True).save(path)
                return
            training = self.training

            def write_checkpoint() -> None:
                self.eval()
                checkpoint.save_checkpoint(self._state, path, training)

            self._run_and_restore_mode([training], write_checkpoint)

    def load(
        self, path: str | os.PathLike[str], *, strict: bool = True, keep: str | Iterable[str] = ()
    ) -> Unmatched:
        """Restore what `save` wrote, the parameters in place.

        Args:
            path: The file.
            strict: If False, load the parameters that match in path, shape and dtype, and leave the others.
            keep: Hyperparameters that keep their current values, such as `"lr"` for a new schedule or
                `"state_dtype"` to convert the state.

        Returns:
            The skipped paths, as the lists `missing` and `unexpected`.

        Raises:
            ValueError: The file is damaged or does not match this optimizer, which is left unchanged.
        """
        from fastopt._serialization import checkpoint, loading

        self._check_attached()
        with self._state.lock:
            kept_names = loading.validate_keep(self._state, keep)
            modes: list[bool] = []
            return self._run_and_restore_mode(
                modes, lambda: checkpoint.load_checkpoint(self._state, path, strict, kept_names, modes.append)
            )

    def _run_and_restore_mode[Result](self, modes: list[bool], action: Callable[[], Result]) -> Result:
        """Call `action`, then set `training` to the value in `modes`, if any, also if `action` raises."""

        def restore_mode() -> None:
            for training in modes:
                (self.train if training else self.eval)()

        try:
            result = action()
            restore_mode()  # Inside the `try`, so that it is repeated if a signal handler interrupts it.
        except BaseException:
            restore_mode()
            raise
        return result

    def share_memory(self) -> Self:
        """Move the state and the step counts to shared memory, and return the optimizer.

        Processes that are forked later, or that receive the optimizer through `multiprocessing`, then train
        the same arrays without locks (Hogwild). Arrays that were taken from `ema_params` or `state` earlier
        are no longer updated.

        Raises:
            ValueError: A parameter is not in shared memory. Build the model on
                [`to_shared(params)`][fastopt.to_shared].
        """
        from fastopt._serialization import sharing

        self._check_attached()
        with self._state.lock:
            sharing.share_state(self._state)
        return self

    def __getstate__(self) -> dict[str, Any]:
        from fastopt._serialization import pickling

        with self._state.lock:
            return pickling.serialize_optimizer(self, self._state) | {"extras": self._get_extra_attributes()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        from fastopt._serialization import pickling

        restored = pickling.deserialize_optimizer(type(self), pickled)
        self._state = restored.state
        vars(self).update(restored.attributes)
        self._detached_error = self._detached_error or restored.detached_error

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from fastopt._serialization.context import DeepcopyContext, current_context

        copied = memo[id(self)] = object.__new__(type(self))
        with current_context.set(DeepcopyContext(memo)):
            pickled = self.__getstate__()
        copied.__setstate__(deepcopy(pickled, memo))
        return copied

    def __copy__(self) -> Self:
        return self._clone_optimizer(copy_params=False)

    def _clone_optimizer(self, copy_params: bool) -> Self:
        """Return an optimizer with a copy of the state, over the same parameters or over copies of them."""
        from fastopt._serialization import pickling

        copied, state = object.__new__(type(self)), self._state
        with state.lock:
            pickled = pickling.serialize_state(state) | {"extras": self._get_extra_attributes()}
            params = {"arrays": deepcopy(state.tree.arrays)} if copy_params else {"root": state.tree.root}
            copied.__setstate__(pickled | params)
        return copied

    def _get_extra_attributes(self) -> dict[str, Any]:
        self._resolve_detached_error()
        return {name: value for name, value in vars(self).items() if name not in ("_state", "_entries")}

    def _resolve_detached_error(self) -> None:
        if callable(self._detached_error):
            self._detached_error = self._detached_error()

    def _check_attached(self) -> None:
        """Raise if this is a copy that may not train its model's arrays."""
        self._resolve_detached_error()
        if self._detached_error:
            raise RuntimeError(self._detached_error)
