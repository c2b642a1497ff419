"""Replacing a host's function with one whose arguments are bound by name."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class SeamError(Exception):
    """The host's code is not what a patch was written for."""


def resolve(target: str) -> Any:
    """The object at `package.module:Class.attribute`."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise SeamError(f"{target} was not found ({error})") from error


class Call:
    """The host's own function, ready to run with the arguments that it was given."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function = function
        self._bound = bound

    def __call__(self, **changes: Any) -> Any:
        bound = self._bound.signature.bind_partial()
        bound.arguments.update(self._bound.arguments, **changes)
        return self._function(*bound.args, **bound.kwargs)


@dataclass(frozen=True)
class Seam:
    """One checked replacement that has not been installed yet."""

    owner: Any
    name: str
    replacement: Any

    def install(self) -> Callable[[], None]:
        """Returns the function that undoes it."""
        own = vars(self.owner)
        if self.name in own:
            undo = functools.partial(setattr, self.owner, self.name, own[self.name])
        else:
            undo = functools.partial(delattr, self.owner, self.name)
        setattr(self.owner, self.name, self.replacement)
        return undo


def make_seam(target: str, handler: Callable[..., Any], ignores: Collection[str] | None) -> Seam:
    """Route calls of `target` to `handler(call, **the arguments that it names)`.

    A handler's parameter with a default may be missing from the host. Unless `ignores` is None,
    the host may have no parameter that the handler neither names nor ignores.
    """
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    function = resolve(target)
    owner = resolve(f"{module}:{owner_path}")
    if not callable(function):
        raise SeamError(f"{target} is no longer a function")
    descriptor = type(inspect.getattr_static(owner, name))
    if descriptor is classmethod:
        function = function.__func__
    signature = inspect.signature(function)
    names = _shared_parameters(target, signature, handler, ignores)

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        arguments = {key: bound.arguments.get(key, signature.parameters[key].default) for key in names}
        return handler(Call(function, bound), **arguments)

    return Seam(owner, name, descriptor(replacement) if descriptor in (classmethod, staticmethod) else replacement)


def _shared_parameters(
    target: str, signature: inspect.Signature, handler: Callable[..., Any], ignores: Collection[str] | None
) -> list[str]:
    offered = [name for name, parameter in signature.parameters.items() if parameter.kind not in _VARIADIC]
    _, *wanted = inspect.signature(handler).parameters.values()
    missing = [p.name for p in wanted if p.name not in offered and p.default is inspect.Parameter.empty]
    if missing:
        raise SeamError(f"{target} has no parameter {', '.join(missing)}")
    names = [parameter.name for parameter in wanted if parameter.name in offered]
    unknown = [] if ignores is None else [name for name in offered if name not in {*names, *ignores}]
    if unknown:
        raise SeamError(f"{target} has the new parameter {', '.join(unknown)}")
    return names
