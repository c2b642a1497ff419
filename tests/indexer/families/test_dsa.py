import copy

import pytest
import torch
from torch import nn

from indexfuse import DSAIndexer, IndexerSpec
from indexfuse.kernels.front import reference
from indexfuse.kernels.select import reference as select_reference
from tests.indexer.support import (
    GLM5,
    SMALL,
    SMALL_SIZES,
    Request,
    both_paths,
    loaded_indexer,
    random_weights,
    recall,
    relative_error,
)
from tests.support import DEVICE, POISON, counting, ints, randn, run_python, same_bytes

SPEC = IndexerSpec.from_config(SMALL)
# An occasional FP8 value rounds the other way. FP8's own error is 0.026.
ROUNDING = 0.005


@pytest.mark.parametrize("config", [SMALL, GLM5 | SMALL_SIZES], ids=["v32", "glm5"])
@pytest.mark.parametrize(
    "conventions", [{}, {"hadamard": True, "pow2_query_scales": True, "pow2_key_scales": True}]
)
def test_the_fused_and_split_paths_agree(config, conventions):
    spec = IndexerSpec.from_config(config, **conventions)
    weights, request = random_weights(spec), Request.random(spec, 200)
    with counting() as fused:
        indices, cache = request.run(loaded_indexer(spec, weights))
    with counting() as split:
        split_indices, split_cache = request.run(loaded_indexer(spec, weights, fused=False))
    assert (fused.prepare_launches, split.prepare_launches) == (2, 0)
    assert relative_error(request.cached_keys(cache), request.cached_keys(split_cache)) < ROUNDING
    assert recall(indices, split_indices) > 0.98


@pytest.mark.parametrize(
    ("variable", "launches", "hadamard"),
    [
        ("DISABLE_DSA_INDEXER_FUSION", 0, False),
        ("SGLANG_DISABLE_DSA_INDEXER_FUSION", 0, False),
        ("INDEXFUSE_HADAMARD", 2, True),
    ],
)
def test_from_config_follows_the_switches(variable, launches, hadamard, monkeypatch):
    monkeypatch.setenv(variable, "1")
    indexer = DSAIndexer.from_config(SMALL, device=DEVICE)
    indexer.load_weights({name: 0 * weight for name, weight in random_weights(SPEC).items()})
    with counting() as counted:
        indices, _ = Request.random(SPEC, 40).run(indexer)
    assert (counted.prepare_launches, counted.select_launches) == (launches, 1)
    assert indexer.spec.encoding.hadamard is hadamard
    # With weights of zero every score ties, and the lowest positions win.
    assert indices.tolist() == [list(range(32))] * 4


@both_paths
def test_gates_are_not_rounded_to_bf16(fused):
    weights = random_weights(SPEC)
    weights["wq_b.weight"] = weights["wq_b.weight"][:128].repeat(4, 1)
    weights["weights_proj.weight"].zero_()[:2, :2] = torch.tensor([[1, 0], [1, 2**-9]])
    request = Request.random(SPEC, 1)
    request.hidden.fill_(1)
    arguments = request.key_arguments(slice(None), request.new_cache())
    _, head_weights = loaded_indexer(SPEC, weights, fused=fused).prepare(q_latent=request.q_latent, **arguments)
    assert (head_weights[0, 1] / head_weights[0, 0]).item() == pytest.approx(1 + 2**-9, abs=1e-6)


class RankOneAdapter(nn.Module):
    """Adapts one of two requests in a batch: the odd rows. Its parameters want gradients."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(randn(1, base.in_features) * base.in_features**-0.5)
        self.up = nn.Parameter(2 * randn(base.out_features, 1))

    def forward(self, inputs):
        outputs = self.base(inputs)
        adapted = torch.arange(len(inputs), device=inputs.device)[:, None] % 2
        return (outputs + adapted * (inputs.float() @ self.down.T @ self.up.T)).to(outputs.dtype)


@pytest.mark.parametrize("name", ["wk", "weights_proj", "wq_b"])
def test_base_and_adapted_requests_in_one_batch_each_equal_their_merged_weights(name):
    weights, request = random_weights(SPEC), Request.random(SPEC, 128)
    indexer = loaded_indexer(SPEC, weights)
    adapter = RankOneAdapter(getattr(indexer, name))
    setattr(indexer, name, adapter)
    merged = weights | {f"{name}.weight": (adapter.base.weight + adapter.up @ adapter.down).detach()}
    base_indices, _ = request.run(loaded_indexer(SPEC, weights))
    merged_indices, _ = request.run(loaded_indexer(SPEC, merged))

    cache, pool_pages = torch.cat([request.new_cache()] * 2), len(request.new_cache())
    twin = Request(request.hidden, request.q_latent, request.positions, request.pages + pool_pages)

    def interleaved(tokens, names):
        pair = request.arguments(tokens, cache), twin.arguments(tokens, cache)
        return {name: torch.stack([one[name] for one in pair], dim=1).flatten(0, 1) for name in names}

    with counting() as counted:
        indexer.write_keys(**interleaved(slice(-4), ["hidden", "positions", "slots"]), cache=cache)
        indices = indexer(
            **interleaved(slice(-4, None), ["hidden", "q_latent", "positions", "slots", "lengths"]),
            cache=cache,
            block_table=torch.stack([request.pages, twin.pages]),
            requests=ints([0, 1] * 4),
        )
    assert counted.prepare_launches == (2 if name == "wq_b" else 0)
    assert recall(indices[0::2], base_indices) > 0.95
    assert recall(indices[1::2], merged_indices) > 0.95
    assert recall(merged_indices, base_indices) < 0.8


def test_a_query_projection_that_was_replaced_may_stay_on_another_device():
    indexer, request = loaded_indexer(), Request.random(SPEC, 8)
    expected, original = request.run(indexer), indexer.wq_b
    indexer.wq_b = copy.deepcopy(original)
    original.to("meta")
    assert all(map(same_bytes, request.run(indexer), expected))


NEGATIONS = {
    "hook": lambda linear: linear.register_forward_hook(lambda _, inputs, output: -output),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "forward": lambda linear: setattr(linear, "forward", lambda inputs: -type(linear).forward(linear, inputs)),
}


@pytest.mark.parametrize("negate", NEGATIONS.values(), ids=NEGATIONS)
@pytest.mark.parametrize("name", ["wk", "weights_proj"])
def test_adapters_that_keep_the_module_in_place_are_not_bypassed(name, negate):
    weights, request = random_weights(SPEC), Request.random(SPEC, 64)
    indexer = loaded_indexer(SPEC, weights)
    negate(getattr(indexer, name))
    merged = loaded_indexer(SPEC, weights | {f"{name}.weight": -weights[f"{name}.weight"]}, fused=False)
    assert all(map(same_bytes, request.run(indexer, rows=1), request.run(merged, rows=1)))


def test_a_cpu_without_the_interpreter_runs_plain_torch(tmp_path):
    program = """
        import sys, pytest, torch, indexfuse
        from tests.indexer.support import Request
        from tests.indexer.support import loaded_indexer

        spec, weights, tensors = torch.load(sys.argv[1], map_location="cpu", weights_only=False)
        indexer, request = loaded_indexer(spec, weights), Request(**tensors)
        torch.save(request.run(indexer)[0], sys.argv[1])
        assert not indexer.runs_fused and not any(indexfuse.read_counters())
        with pytest.raises(ValueError, match="lengths must have shape"):
            indexer(**request.arguments(slice(4), request.new_cache()) | {"lengths": request.pages})
        with pytest.raises(ValueError, match="scores is on cpu.*TRITON_INTERPRET=1"):
            indexfuse.select_topk(torch.ones(1, 8), torch.tensor([8]), 2)
    """
    weights, request, path = random_weights(SPEC), Request.random(SPEC, 100), tmp_path / "exchange.pt"
    torch.save((SPEC, weights, vars(request)), path)
    run_python("-c", program, path, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert recall(torch.load(path), request.run(loaded_indexer(SPEC, weights))[0]) > 0.95


@pytest.mark.parametrize(("hadamard", "prefill_is_fused"), [(False, True), (True, True), (True, False)])
@pytest.mark.slow
def test_decoding_past_k_after_a_key_only_prefill_stays_in_one_basis(hadamard, prefill_is_fused):
    spec = IndexerSpec.from_config(SMALL | {"index_topk": 2048}, hadamard=hadamard)
    weights, request = random_weights(spec), Request.random(spec, 2100)
    indexer, cache = loaded_indexer(spec, weights), request.new_cache()
    prefill = loaded_indexer(spec, weights, fused=prefill_is_fused)
    prefill.write_keys(**request.key_arguments(slice(2000), cache))
    with counting() as counted:
        indexer.prepare(q_latent=request.q_latent[2000:-1], **request.key_arguments(slice(2000, -1), cache))
        indices = indexer(**request.arguments(slice(-1, None), cache))
    assert (counted.prepare_launches, counted.score_launches, counted.select_launches) == (2, 1, 1)

    whole_cache = request.new_cache()
    q_fp8, head_weights = loaded_indexer(spec, weights, fused=False).prepare(
        q_latent=request.q_latent, **request.key_arguments(slice(None), whole_cache)
    )
    expected = select_reference.topk_paged(
        q_fp8[-1:], head_weights[-1:], whole_cache, request.pages[None], ints([2100]), 2048
    )
    assert relative_error(request.cached_keys(cache), request.cached_keys(whole_cache)) < ROUNDING
    # Only 52 keys lose, so a mixed basis would still have a recall of 0.975.
    assert recall(indices, expected) >= 2047 / 2048


@both_paths
def test_padding_and_bad_slots_are_stepped_around(fused):
    request = Request.random(SPEC, 6)
    request.positions[4], cache = -1, request.new_cache()
    arguments = request.arguments(slice(None), cache)
    arguments["slots"][4:], arguments["lengths"][4:] = ints([-1, 10**6]), 0
    with counting() as counted:
        indices = loaded_indexer(fused=fused)(**arguments)
    assert (indices >= 0).sum(dim=1).tolist() == [1, 2, 3, 4, 0, 0]
    assert reference.cache_views(cache)[1].isfinite().sum() == 4
    assert (counted.bad_slots, counted.bad_positions, counted.nan_rows) == (1, 0, 0)


@both_paths
@pytest.mark.parametrize("position", [-1, SPEC.rope.max_positions, 2**32])
def test_an_eager_call_refuses_a_position_outside_the_table_and_writes_nothing(fused, position):
    request = Request.random(SPEC, 4)
    request.positions[2], cache = position, request.new_cache()
    with pytest.raises(ValueError, match=f"positions has {position}, .*max_position_embeddings"):
        loaded_indexer(fused=fused)(**request.arguments(slice(None), cache))
    assert (cache == POISON).all()


@both_paths
def test_an_empty_step(fused):
    request = Request.random(SPEC, 4)
    cache = request.new_cache()
    assert loaded_indexer(fused=fused)(**request.arguments(slice(0), cache)).shape == (0, 32)
    assert (cache == POISON).all()


SPOILERS = {
    "type": lambda tensor: tensor.tolist(),
    "dtype": lambda tensor: tensor.double(),
    "rank": lambda tensor: tensor[None],
    "size": lambda tensor: tensor[..., :-1] if tensor.shape[-1] > 1 else tensor[0],
    "device": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize(
    "name", ["hidden", "q_latent", "positions", "slots", "cache", "block_table", "lengths", "requests"]
)
def test_both_paths_refuse_a_bad_argument_alike_and_write_nothing(name):
    request, indexers = Request.random(SPEC, 4), [loaded_indexer(fused=fused) for fused in (True, False)]
    cache = request.new_cache()
    calls = {
        "forward": request.arguments(slice(4), cache),
        "write_keys": request.key_arguments(slice(4), cache),
    }
    for method, arguments in calls.items():
        for spoil in SPOILERS.values() if name in arguments else ():
            refusals = set()
            for indexer in indexers:
                with pytest.raises((TypeError, ValueError), match=f"^{name} ") as refusal:
                    getattr(indexer, method)(**arguments | {name: spoil(arguments[name])})
                refusals.add(repr(refusal.value))
            assert len(refusals) == 1
    assert (cache == POISON).all()


def test_common_mistakes_are_explained():
    with pytest.raises(TypeError, match="spec must be an IndexerSpec, not dict"):
        DSAIndexer(SMALL)
    request = Request.random(SPEC, 4)
    with pytest.raises(ValueError, match=r"block_table has 1 rows.*Pass requests"):
        loaded_indexer()(**request.arguments(slice(4), request.new_cache()) | {"requests": None})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda indexer: setattr(indexer, "k_norm", nn.LayerNorm(64, device=DEVICE)), "k_norm.weight"),
        (lambda indexer: setattr(indexer, "cos_sin", indexer.cos_sin[:, :8]), "cos_sin"),
        (lambda indexer: indexer.wq_b.register_forward_hook(lambda *call: call[2].int()), "output of wq_b"),
        (lambda indexer: indexer.wq_b.register_forward_hook(lambda *call: call[2][1:]), "output of wq_b"),
        (nn.Module.double, "wk.weight"),
    ],
)
def test_a_replaced_tensor_that_the_kernels_would_misread_is_named(change, named):
    indexer = loaded_indexer(SPEC, random_weights(SPEC))
    change(indexer)
    with pytest.raises((TypeError, ValueError), match=named):
        Request.random(SPEC, 8).run(indexer)
