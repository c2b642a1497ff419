"""The public functions refuse a wrong argument by name, before any kernel runs."""

import inspect

import pytest
import torch

import indexfuse
from tests.indexer.support import SMALL
from tests.support import DEVICE, counting, filled_cache, ints, queries, randn, run_python

SPEC = indexfuse.IndexerSpec.from_config(SMALL)
ROWS, K = 2, 8
FUNCTIONS = ["prepare", "prepare_keys", "score_paged", "select_topk", "topk_paged"]


def good_arguments(function):
    cache, block_table = filled_cache([20] * ROWS)
    q_fp8, weights = queries(ROWS, SPEC.heads)
    everything = {
        "spec": SPEC,
        "q": randn(ROWS, SPEC.heads, 128),
        "key": randn(ROWS, 128),
        "gates": randn(ROWS, SPEC.heads),
        "norm_weight": randn(128),
        "norm_bias": randn(128),
        "cos_sin": SPEC.cos_sin(DEVICE),
        "positions": ints([1, 2]),
        "slots": ints([1, 2]),
        "cache": cache,
        "q_fp8": q_fp8,
        "weights": weights,
        "block_table": block_table,
        "lengths": ints([20, 5]),
        "requests": ints([1, 0]),
        "scores": randn(ROWS, 64),
        "starts": ints([0, 3]),
        "k": K,
        "out": randn(ROWS, 64) if function == "score_paged" else ints([[0] * K] * ROWS),
    }
    parameters = inspect.signature(getattr(indexfuse, function)).parameters
    return {name: value for name, value in everything.items() if name in parameters}


def assert_refused(function, name, arguments, error):
    with counting() as counted, pytest.raises(error, match=rf"\b{name}\b"):
        getattr(indexfuse, function)(**arguments)
    assert not any(vars(counted).values())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_unspoiled_arguments_run_a_kernel(function):
    with counting() as counted:
        getattr(indexfuse, function)(**good_arguments(function))
    assert counted.prepare_launches + counted.score_launches + counted.select_launches > 0


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda tensor: tensor.tolist(), TypeError),
        (lambda tensor: tensor.to(torch.int16), TypeError),
        (lambda tensor: tensor[None], ValueError),
        (lambda tensor: tensor[0], ValueError),
        (lambda tensor: tensor.to("meta"), ValueError),
        pytest.param(lambda tensor: tensor.cpu(), ValueError, marks=pytest.mark.gpu),
    ],
    ids=["list", "dtype", "extra-dim", "missing-dim", "meta", "cpu"],
)
def test_every_tensor_is_checked(function, spoil, error):
    arguments = good_arguments(function)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            assert_refused(function, name, arguments | {name: spoil(value)}, error)


# The dimensions that are fixed, or that an earlier argument has settled.
KEY_DIMS = {"norm_weight": [0], "norm_bias": [0], "cos_sin": [1], "positions": [0], "slots": [0], "cache": [1]}
PAGED_DIMS = {"q_fp8": [2], "weights": [0, 1], "cache": [1], "lengths": [0], "requests": [0]}
BOUND_DIMS = {
    "prepare": {"q": [1, 2], "key": [0, 1], "gates": [0, 1], **KEY_DIMS},
    "prepare_keys": {"key": [1], **KEY_DIMS},
    "score_paged": {**PAGED_DIMS, "out": [0]},
    "select_topk": {"lengths": [0], "starts": [0], "out": [0, 1]},
    "topk_paged": {**PAGED_DIMS, "out": [0, 1]},
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_size_is_checked(function):
    arguments = good_arguments(function)
    for name, dims in BOUND_DIMS[function].items():
        for dim in dims:
            shorter = arguments[name].narrow(dim, 0, arguments[name].shape[dim] - 1)
            assert_refused(function, name, arguments | {name: shorter}, ValueError)


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "name", "changes", "error"),
    [
        ("prepare", "spec", {"spec": SMALL}, TypeError),
        ("prepare_keys", "spec", {"spec": SPEC.encoding}, TypeError),
        ("prepare", "cos_sin", {"cos_sin": randn(0, 64)}, ValueError),
        ("prepare", "cache", {"cache": empty(0, 8448, dtype=torch.uint8)}, ValueError),
        ("prepare", "cache", {"cache": empty(2, 8452, dtype=torch.uint8)[:, 1:-3]}, ValueError),
        ("prepare", "cache", {"cache": empty(1, 8448, dtype=torch.uint8).expand(2, -1)}, ValueError),
        ("score_paged", "q_fp8", {"q_fp8": empty(ROWS, 129, 128, dtype=torch.float8_e4m3fn)}, ValueError),
        ("score_paged", "block_table", {"block_table": ints([[0]]), "requests": None}, ValueError),
        ("score_paged", "rows_per_request", {"rows_per_request": 2}, ValueError),
        ("select_topk", "k", {"k": 0}, ValueError),
        ("select_topk", "k", {"k": 8.0}, TypeError),
        ("select_topk", "out", {"out": empty(K, ROWS, dtype=torch.int32).T}, ValueError),
        ("topk_paged", "k", {"k": 2049}, ValueError),
        ("topk_paged", "k", {"k": True}, TypeError),
        ("topk_paged", "after_prepare", {"after_prepare": None}, TypeError),
        ("topk_paged", "scratch_bytes", {"scratch_bytes": 16}, ValueError),
        ("topk_paged", "slot_table", {"slot_table": ints([[0]])}, ValueError),
        ("topk_paged", "offsets", {"offsets": randn(ROWS)}, TypeError),
        ("topk_paged", "offsets", {"offsets": ints([0, 0]), "slot_table": ints([[0], [1]])}, ValueError),
    ],
)
def test_limits_and_layouts_are_checked(function, name, changes, error):
    assert_refused(function, name, good_arguments(function) | changes, error)


def test_a_page_too_large_for_int32_offsets_is_refused():
    cache = empty(1, 2**24 + 1, 128, dtype=torch.float8_e4m3fn)
    assert_refused("score_paged", "cache", good_arguments("score_paged") | {"cache": cache}, ValueError)


def test_importing_the_package_imports_neither_torch_nor_an_engine():
    modules = run_python("-c", "import sys, indexfuse; print(*sys.modules)").stdout.split()
    assert "indexfuse" in modules
    assert not {"torch", "triton", "vllm", "sglang"} & set(modules)
