from types import SimpleNamespace

import pytest

from indexfuse import patches as built_in
from indexfuse.hooks import Capture
from indexfuse.hooks.capture import BoundError, raise_to_bounds, worst_case_bounds
from indexfuse.hooks.specs import collect_patches, plugin_manager
from indexfuse.patches.vllm.fixes.capture_bounds import BuiltInBounds

HEADER = "from indexfuse.hooks import hookimpl\n@hookimpl\n"
KNOWN = {"max_seq_len", "max_query_len"}


def answering(expression):
    return f"{HEADER}def indexfuse_capture_bounds(capture): return {expression}"


def bounds():
    capture = Capture(engine="vllm", num_tokens=256, max_model_len=8192)
    return worst_case_bounds(plugin_manager(BuiltInBounds()), capture, KNOWN)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("None", {"max_seq_len": 8192}),
        ("{'max_query_len': capture.num_tokens}", {"max_seq_len": 8192, "max_query_len": 256}),
        ("{'max_seq_len': capture.max_model_len + 1}", {"max_seq_len": 8193}),
        ("{'max_seq_len': 0}", {"max_seq_len": 8192}),
    ],
    ids=["nothing", "another bound", "larger", "smaller"],
)
def test_an_extension_can_add_or_raise_a_bound_but_not_lower_one(install, answer, expected):
    install("toy_a", answering(answer))
    assert bounds() == expected


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("{'max_seqlen': 1}", "'max_seqlen', but vllm has max_query_len, max_seq_len"),
        ("{'max_seq_len': 1.5}", "max_seq_len as 1.5"),
        ("{'max_seq_len': True}", "max_seq_len as True"),
        ("{'max_seq_len': -1}", "max_seq_len as -1"),
        ("[1]", "AttributeError"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_answer_names_its_extension(install, answer, problem):
    install("toy_a", answering(answer))
    with pytest.raises(BoundError, match=f"^toy_a .*{problem}"):
        bounds()


def test_a_wrong_signature_is_caught_at_registration(install):
    install("toy_a", answering("None").replace("(capture)", "(graph)"))
    assert collect_patches(plugin_manager(built_in), "vllm")[-1].name == "extension-toy_a"
    assert bounds() == {"max_seq_len": 8192}


def test_metadata_is_only_ever_raised():
    metadata = SimpleNamespace(short=2, long=900, unused=None, other=7)
    raise_to_bounds(metadata, {"short": 512, "long": 512, "unused": 512})
    assert vars(metadata) == {"short": 512, "long": 900, "unused": None, "other": 7}
