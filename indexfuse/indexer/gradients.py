"""The kernels have no backward pass. A result that autograd would differentiate says so, when it is asked."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch


def wants_gradient(tensors: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, name: str, *inputs: object) -> torch.Tensor:
        context.name_of_call = name
        # So the caller's own `out` gets the same history.
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: object) -> NoReturn:
        raise NotImplementedError(
            f"indexfuse's {context.name_of_call} has no backward pass, but a gradient has reached it. "
            "Detach its inputs if they need none, or compute this step in torch."
        )


def without_backward(name: str, result: torch.Tensor, *inputs: object) -> torch.Tensor:
    """`result`, which makes a backward pass to `inputs` fail instead of leaving them out."""
    if wants_gradient(inputs):
        _NoGradient.apply(result, name, *inputs)
    return result
