"""Replacing an engine's function with one whose arguments are bound by name."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MISSING = inspect.Parameter.empty


class SeamError(Exception):
    """The engine's code is not what a patch was written for."""


def resolve(target: str) -> Any:
    """The object at `package.module:Class.attribute`."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise SeamError(f"{target} was not found ({error})") from error


class Call:
    """The engine's own function, ready to run with the arguments that it was given."""

    __slots__ = ("_args", "_function", "_kwargs", "_places")

    def __init__(
        self,
        function: Callable[..., Any],
        places: Mapping[str, int],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._function, self._places, self._args, self._kwargs = function, places, args, kwargs

    def __call__(self, /, **changes: Any) -> Any:
        args, kwargs = [*self._args], self._kwargs | changes
        # Other names go as keywords, so that the engine either collects or refuses them.
        for name in changes:
            if (place := self._places.get(name, len(args))) < len(args):
                args[place] = kwargs.pop(name)
        return self._function(*args, **kwargs)


@dataclass(frozen=True)
class Seam:
    """One checked replacement that has not been installed yet."""

    owner: Any
    name: str
    # Takes the attribute that is in place and returns its replacement.
    replace: Callable[[Any], Any]

    def install(self) -> Callable[[], None]:
        """Returns the function that undoes it."""
        # Read only now: another seam on this function may have gone in since the check.
        current = inspect.getattr_static(self.owner, self.name)
        if self.name in vars(self.owner):
            undo = functools.partial(setattr, self.owner, self.name, current)
        else:
            undo = functools.partial(delattr, self.owner, self.name)
        setattr(self.owner, self.name, self.replace(current))
        return undo


def make_seam(target: str, handler: Callable[..., Any], ignores: Collection[str] | None) -> Seam:
    """Route calls of `target` to `handler(call, **the arguments that it names)`.

    A handler's parameter with a default may be missing from the engine, or reach it through `**kwargs`.
    Unless `ignores` is None, the engine may have no parameter, `*args` and `**kwargs` included, that the
    handler neither names nor ignores.
    """
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    resolve(target)
    owner = resolve(f"{module}:{owner_path}")
    signature = _signature(target, inspect.getattr_static(owner, name, None))
    shared, optional = _match_parameters(target, signature, handler, ignores)
    # `signature.bind` would cost each layer of an eager step more than its launches do.
    places = {
        key: place for place, (key, each) in enumerate(signature.parameters.items()) if each.kind in _POSITIONAL
    }
    wanted = [(key, places.get(key, sys.maxsize), signature.parameters[key].default) for key in shared]

    def replace(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(replace(function.__func__))

        @functools.wraps(function)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            count, arguments = len(args), {key: kwargs[key] for key in optional if key in kwargs}
            for key, place, default in wanted:
                value = arguments[key] = args[place] if place < count else kwargs.get(key, default)
                if value is _MISSING:
                    raise TypeError(f"{target} was called without {key}")
            return handler(Call(function, places, args, kwargs), **arguments)

        return replacement

    return Seam(owner, name, replace)


def _signature(target: str, attribute: Any) -> inspect.Signature:
    function = attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute
    if not callable(function) or inspect.isclass(function):
        raise SeamError(f"{target} is no longer a function")
    try:
        return inspect.signature(function)
    except ValueError as error:
        raise SeamError(f"{target} has no signature to check") from error


def _match_parameters(
    target: str, signature: inspect.Signature, handler: Callable[..., Any], ignores: Collection[str] | None
) -> tuple[list[str], list[str]]:
    """The handler's parameters that the engine names too, and those that it does not."""
    offered = [name for name, parameter in signature.parameters.items() if parameter.kind not in _VARIADIC]
    wanted = [p for p in list(inspect.signature(handler).parameters.values())[1:] if p.kind not in _VARIADIC]
    missing = [p.name for p in wanted if p.name not in offered and p.default is inspect.Parameter.empty]
    if missing:
        raise SeamError(f"{target} has no parameter {', '.join(missing)}")
    shared = [parameter.name for parameter in wanted if parameter.name in offered]
    unknown = [] if ignores is None else [key for key in signature.parameters if key not in {*shared, *ignores}]
    if unknown:
        raise SeamError(f"{target} has the new parameter {', '.join(unknown)}")
    return shared, [parameter.name for parameter in wanted if parameter.name not in offered]
