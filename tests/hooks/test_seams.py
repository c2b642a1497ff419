import importlib
import inspect

import pytest

from indexfuse.hooks import Host, PatchContext
from indexfuse.hooks.seams import SeamError, make_seam
from indexfuse.settings import Settings


@pytest.fixture
def host(write):
    write(
        "toy.py",
        """
        LIMIT = 3
        def plain(first, second=2, *, third=3): return first, second, third
        def swapped(second, first): return first, second
        def variadic(first, /, *args, **kwargs): return first, args, kwargs

        class Base:
            def method(self, value): return type(self).__name__, value
            @classmethod
            def of_class(cls, value): return cls.__name__, value
            @staticmethod
            def static(value): return "static", value
            @property
            def size(self): return 1

        class Child(Base): pass
        """,
    )
    return importlib.import_module("toy")


def hook(name, handler, ignores=None):
    return make_seam(f"toy:{name}", handler, ignores).install()


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [((1,), {}, (3, 2)), ((1, 5), {}, (3, 5)), ((), {"third": 7, "second": 5, "first": 1}, (7, 5))],
)
def test_arguments_arrive_by_name_with_the_hosts_defaults(host, args, kwargs, expected):
    hook("plain", lambda call, third, second=None: (third, second))
    assert host.plain(*args, **kwargs) == expected


def test_call_changes_arguments_for_that_call_only(host):
    hook("plain", lambda call: [call(third=9), call(first=0, second=0), call()])
    assert host.plain(1) == [(1, 2, 9), (0, 0, 3), (1, 2, 3)]


def test_call_does_not_drop_a_misspelt_argument(host):
    hook("plain", lambda call: call(thrid=9))
    with pytest.raises(TypeError, match="thrid"):
        host.plain(1)


def test_variadic_arguments_pass_through(host):
    hook("variadic", lambda call, first, mode="unset": (mode, call(first=-first, added=True)))
    assert host.variadic(1, 2, 3, mode="fast") == ("fast", (-1, (2, 3), {"mode": "fast", "added": True}))
    assert host.variadic(1) == ("unset", (-1, (), {"added": True}))


@pytest.mark.parametrize(
    ("target", "handler", "ignores", "message"),
    [
        ("toy:plain", lambda call, renamed: 0, None, "has no parameter renamed"),
        ("toy:plain", lambda call, first: 0, ["second"], "has the new parameter third"),
        ("toy:variadic", lambda call, first: 0, ["args"], "has the new parameter kwargs"),
        ("toy:variadic", lambda call, mode: 0, None, "has no parameter mode"),
        ("toy:gone", lambda call: 0, None, "was not found"),
        ("toy.gone:plain", lambda call: 0, None, "was not found"),
        *[
            (f"toy:{name}", lambda call: 0, None, "is no longer a function")
            for name in ("LIMIT", "Base.size", "Base")
        ],
    ],
)
def test_a_changed_host_is_refused(host, target, handler, ignores, message):
    with pytest.raises(SeamError, match=f"{target} {message}"):
        make_seam(target, handler, ignores)


def test_a_parameter_with_a_default_may_be_missing_from_the_host(host):
    hook("plain", lambda call, first, newer="absent", **_: (first, newer), ignores=["second", "third"])
    assert host.plain(1) == (1, "absent")


@pytest.mark.parametrize("owner", ["Base", "Child"])
@pytest.mark.parametrize(("name", "label"), [("method", "Child"), ("of_class", "Child"), ("static", "static")])
def test_own_and_inherited_methods_of_each_kind(host, owner, name, label):
    before = dict(vars(host.Base)), dict(vars(host.Child))
    signature = inspect.signature(getattr(host.Child, name))
    undo = hook(f"{owner}.{name}", lambda call, value: call(value=value + 1))
    assert getattr(host.Child(), name)(1) == (label, 2)
    assert getattr(host.Base(), name)(1)[1] == (2 if owner == "Base" else 1)
    assert inspect.signature(getattr(host.Child, name)) == signature
    undo()
    assert (vars(host.Base), vars(host.Child)) == before


def test_call_can_change_self(host):
    hook("Base.method", lambda call: call(self=host.Child()))
    assert host.Base().method(1) == ("Child", 1)


def test_one_handler_serves_two_targets(host):
    context = PatchContext(Host("1.0"), Settings())

    @context.replace("toy:plain", ignores=["third"])
    @context.replace("toy:swapped")
    def subtract(call, first, second):
        return first - second

    assert host.plain(5, 1) == (5, 1, 3)
    for seam in context.seams:
        seam.install()
    assert (host.plain(5, 1), host.swapped(5, 1)) == (4, -4)


def test_seams_checked_together_on_one_function_both_run(host):
    for seam in [make_seam("toy:plain", lambda call, tag=tag: (*call(), tag), None) for tag in "ab"]:
        seam.install()
    assert host.plain(1) == (1, 2, 3, "a", "b")
