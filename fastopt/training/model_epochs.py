"""The epochs of a `CompiledModel`: in compiled code where the data allow that, else batch by batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from fastopt._core.dtypes import Array
from fastopt._optimizer.interface import get_state
from fastopt._optimizer.optimizer import Optimizer
from fastopt.training.batches import ArrayBatches, BatchSource
from fastopt.training.compiled_model import ArrangeGrads, CompiledEpochs, CompiledModel, RowError
from fastopt.training.epochs import BatchFunction, EpochRunner
from fastopt.training.metrics import Metrics
from fastopt.training.progress import TrainingProgress


class ModelEpochRunner(EpochRunner):
    """Calls the model with its own `params`, of which the optimizer may hold a subset in any structure."""

    def __init__(
        self,
        model: CompiledModel,
        evaluate: BatchFunction | None,
        batch_weight: Callable[[Any], float] | None,
        display: TrainingProgress | None,
    ) -> None:
        super().__init__(
            self._compute_grads,
            self._compute_validation_metrics,
            batch_weight or model._get_batch_weight,
            display,
        )
        self._model, self._evaluate_model = model, evaluate or model.evaluate
        self._compiles_training = batch_weight is None
        self._compiles_validation = batch_weight is None and evaluate is None
        self._arrange_grads: ArrangeGrads = list
        self._batch_counter = count()

    def train(
        self,
        optimizer: Optimizer,
        params: object,
        source: BatchSource,
        shuffle_seed: tuple[int, ...] | None,
        before_step: Callable[[Metrics], None] | None,
    ) -> Metrics:
        self._arrange_grads = _match_params(self._model.params, optimizer)
        self._model._set_step(optimizer.step_count + optimizer.skipped_steps)
        try:
            compiled = self._bind_data(source)
            if not (compiled and isinstance(source, ArrayBatches) and self._compiles_training) or before_step:
                with self._report_dataset_rows(source, shuffle_seed):
                    return super().train(optimizer, self._model.params, source, shuffle_seed, before_step)
            indices = source.get_epoch_indices(shuffle_seed)
            on_batches = self._display.add_batches if self._display else None
            losses, row_counts = compiled.train(
                optimizer, indices, source.batch_size, on_batches, arrange_grads=self._arrange_grads
            )
            return {"loss": compiled.compute_mean_loss(losses, indices, source.batch_size, row_counts > 0)}
        finally:
            self._model._set_step(optimizer.step_count + optimizer.skipped_steps)

    def validate(self, params: object, source: BatchSource) -> Metrics:
        compiled = self._bind_data(source) if self._compiles_validation else None
        if not (compiled and isinstance(source, ArrayBatches)):
            with self._report_dataset_rows(source, None):
                return super().validate(self._model.params, source)
        indices = source.get_epoch_indices()
        losses = compiled.evaluate(indices, source.batch_size)
        return {"val_loss": compiled.compute_mean_loss(losses, indices, source.batch_size)}

    def _bind_data(self, source: BatchSource) -> CompiledEpochs | None:
        if not isinstance(source, ArrayBatches):
            return None
        try:
            return self._model._bind_data(source.dataset.arrays, source.dataset.name)
        except (TypeError, ValueError) as error:
            error.add_note(f"The arrays are those of fit's argument {source.dataset.name}.")
            raise

    def _compute_grads(self, params: Any, batch: Any) -> tuple[Any, ...]:
        next(self._batch_counter)
        result = self._model(params, batch)
        return result[0], self._arrange_grads(result[1]), *result[2:]  # A subclass may add metrics.

    def _compute_validation_metrics(self, params: Any, batch: Any) -> object:
        next(self._batch_counter)
        return self._evaluate_model(params, batch)

    @contextmanager
    def _report_dataset_rows(
        self, source: BatchSource, shuffle_seed: tuple[int, ...] | None
    ) -> Iterator[None]:
        self._batch_counter = count(-1)
        try:
            yield
        except RowError as error:
            if isinstance(source, ArrayBatches):
                template, _, row = error.args
                position = next(self._batch_counter) * source.batch_size + row
                error.args = (
                    template,
                    f"{source.dataset.name}[0]",
                    source.get_epoch_indices(shuffle_seed)[position],
                )
            raise


def _match_params(model_params: list[Array], optimizer: Optimizer) -> ArrangeGrads:
    if optimizer.params is model_params:
        return list
    tree = get_state(optimizer).tree
    positions = {id(param): position for position, param in enumerate(model_params)}
    for array, path in zip(tree.arrays, tree.paths, strict=True):
        if id(array) not in positions:
            raise ValueError(
                f"the optimizer's params{path} is not one of model.params; build the optimizer on "
                "model.params, or call optimizer.rebind(model.params)"
            )
    selected = [positions[id(array)] for array in tree.arrays]
    return lambda grads: tree.rebuild([grads[position] for position in selected])
