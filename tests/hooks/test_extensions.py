import pytest

from indexfuse import patches as built_in
from indexfuse.hooks import Host
from indexfuse.hooks.patcher import Patcher, State
from indexfuse.hooks.specs import collect_patches, plugin_manager
from indexfuse.settings import Settings

HEADER = "from indexfuse.hooks import hookimpl\nfrom tests.hooks.support import tagging_patch\n@hookimpl\n"


def offering(name):
    return f"{HEADER}def indexfuse_patches(): return [tagging_patch({name!r}, 'os:listdir', engine='sglang')]"


def collected(engine="sglang"):
    return {patch.name: patch for patch in collect_patches(plugin_manager(built_in), engine)}


def test_extensions_follow_the_built_in_patches_in_a_fixed_order(install):
    own, other_engine = list(collected()), list(collected("vllm"))
    install("toy_b", offering("second"))
    install("toy_a", offering("first"))
    assert list(collected()) == [*own, "first", "second"]
    assert list(collected("vllm")) == other_engine


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import toy_missing", "toy_missing"),
        (f"{HEADER}def indexfuse_patches(engin): return []", "engin"),
        (f"{HEADER}def indexfuse_patchs(engine): return []", "indexfuse_patchs"),
        (f"{HEADER}def indexfuse_patches(engine): return 1 / 0", "ZeroDivisionError"),
        (f"{HEADER}def indexfuse_patches(engine): return ['text']", "AttributeError"),
    ],
    ids=["import", "signature", "hook name", "call", "result"],
)
def test_a_broken_extension_is_one_failed_patch(install, source, problem):
    own = list(collected())
    install("toy_a", source)
    install("toy_b", offering("sound"))
    patches = collected()
    assert list(patches) == [*own, "extension-toy_a", "sound"]
    outcome = Patcher().apply(patches["extension-toy_a"], Host("1.0"), Settings())
    assert outcome.state is State.FAILED
    assert problem in outcome.detail


def test_a_name_may_not_be_taken_twice(install):
    install("toy_a", offering("dsa-indexer"))
    with pytest.raises(ValueError, match="More than one sglang patch is called dsa-indexer"):
        collected()
