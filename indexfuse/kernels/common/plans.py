"""Plans are made once for each layout of their inputs, and hold none of those tensors."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import torch

from indexfuse.kernels.common.rows import Rows

Planner = TypeVar("Planner", bound=Callable[..., Any])

# Every new size of an eager step adds a few. To make them all again takes one step's planning.
MAX_PLANS = 1024

known_plans: dict[Hashable, Any] = {}


def layouts_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that a plan may depend on. Triton compiles anew for pointers that are multiples of 16."""
    layouts: list[Any] = []
    for value in values:
        if value is None:
            layouts.append(None)
        elif isinstance(value, torch.Tensor):
            layouts.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16))
        elif isinstance(value, tuple):
            layouts.append(layouts_of(value))
        elif type(value) is Rows:
            layouts.append(layouts_of(vars(value).values()))
        else:
            layouts.append((type(value), value))
    return tuple(layouts)


def by_layout(plan: Planner) -> Planner:
    """Like `functools.cache`, for positional arguments, but a tensor counts only by its layout."""

    @functools.wraps(plan)
    def planned(*arguments: Any) -> Any:
        key = (plan, layouts_of(arguments))
        try:
            return known_plans[key]
        except (KeyError, TypeError):
            # What cannot be hashed is no valid argument, and `plan` says why.
            pass
        made = plan(*arguments)
        if len(known_plans) >= MAX_PLANS:
            known_plans.clear()
        known_plans[key] = made
        return made

    return cast(Planner, planned)
