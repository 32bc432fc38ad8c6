"""Cross-entropy over a vocabulary, with no intermediate tensor as large as the logits."""

from typing import Any

import torch
from torch import Tensor

from fastopt import _kernels
from fastopt.torch._tensors import view_as_array

IGNORED = -1  # the kernels' label for a row that has no loss


@torch.library.custom_op("fastopt::cross_entropy", mutates_args=(), device_types="cpu")
def _cross_entropy_op(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return the float32 sum of the losses, and the float64 logsumexp of each row."""
    is_ignored = labels == ignore_index
    is_invalid = ((labels < 0) | (labels >= logits.shape[1])) & ~is_ignored
    if is_invalid.any():
        raise IndexError(
            f"Target {int(labels[is_invalid][0])} is out of bounds for {logits.shape[1]} classes"
        )
    labels, logsumexp = labels.masked_fill(is_ignored, IGNORED), torch.empty(len(labels), dtype=torch.float64)
    kernel = _kernels.load("layers").compute_logsumexp
    kernel(view_as_array(logits.contiguous()), labels.numpy(), view_as_array(logsumexp))
    losses = logsumexp - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return losses.masked_fill_(is_ignored, 0).sum().float(), logsumexp


@torch.library.custom_op("fastopt::cross_entropy_backward", mutates_args=(), device_types="cpu")
def _cross_entropy_backward_op(
    logits: Tensor, labels: Tensor, logsumexp: Tensor, loss_grad: Tensor
) -> Tensor:
    logits_grad = logits.new_empty(logits.shape)
    _kernels.load("layers").compute_logits_grad(
        view_as_array(logits.contiguous()),
        labels.numpy(),
        view_as_array(logsumexp),
        float(loss_grad),
        view_as_array(logits_grad),
    )
    return logits_grad


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, labels, ctx.ignore_index = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], labels, logits)


def _run_backward(ctx: Any, loss_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logsumexp, labels, logits = ctx.saved_tensors
    if torch.is_grad_enabled():
        options = {"ignore_index": ctx.ignore_index, "reduction": "sum"}
        loss = torch.nn.functional.cross_entropy(logits.float(), labels, **options)
        return *torch.autograd.grad(loss, logits, loss_grad, create_graph=True), None, None
    labels = labels.masked_fill(labels == ctx.ignore_index, IGNORED)
    return _cross_entropy_backward_op(logits, labels, logsumexp, loss_grad), None, None


_cross_entropy_op.register_fake(
    lambda logits, labels, _: (
        logits.new_empty((), dtype=torch.float32),
        logits.new_empty(labels.shape, dtype=torch.float64),
    )
)
_cross_entropy_backward_op.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
_cross_entropy_op.register_autograd(_run_backward, setup_context=_save_inputs)


def compute_cross_entropy_sum(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Return the summed loss of `logits`, of shape (n, class_count), for int64 `labels` of shape (n,)."""
    return _cross_entropy_op(logits, labels, ignore_index)[0]  # type: ignore[no-any-return]
