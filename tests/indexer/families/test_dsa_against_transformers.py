"""The references and the module against transformers' indexers, at the models' real sizes."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from indexfuse import IndexerSpec
from indexfuse.kernels.front import reference
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import reference as select_reference
from tests.indexer.support import GLM5, V32, YARN, Request, both_paths, loaded_indexer, random_weights, recall
from tests.support import DEVICE, counting

MODELS = {
    "v32": (V32, v32.DeepseekV32Indexer, v32.DeepseekV32RotaryEmbedding),
    "glm5": (GLM5, glm.GlmMoeDsaIndexer, glm.GlmMoeDsaRotaryEmbedding),
}
# transformers scores every pair of tokens for every head, so only top-k and the context are scaled down.
TOKENS, TOP_K, ROWS = 400, 64, 6
# FP8 costs a few picks near the cut; a wrong layout costs over a third of them.
RECALL_WITH_FP8, RECALL_WITH_WRONG_ROPE = 0.94, 0.7

models = pytest.mark.parametrize("model", MODELS)


def parsed(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


@functools.cache
def case(model):
    """A spec, weights, a request, and what transformers selects for the request's last rows."""
    values, indexer_class, rotary_class = MODELS[model]
    config = parsed(values | {"index_topk": TOP_K})
    spec = IndexerSpec.from_config(config)
    weights, request = random_weights(spec), Request.random(spec, TOKENS, first_position=5000)
    indexer = indexer_class(config, layer_idx=0)
    indexer.load_state_dict(weights)
    hidden, q_latent = request.hidden[None].float(), request.q_latent[None].float()
    positions = request.positions[None]
    causal_mask = torch.full((1, TOKENS, TOKENS), -torch.inf, device=DEVICE).triu(1)
    cos_sin = rotary_class(config).to(DEVICE)(hidden, positions)
    selected = indexer.to(DEVICE)(hidden, q_latent, cos_sin, causal_mask, positions)
    return spec, weights, request, selected[0, -ROWS:].sort().values


def with_encoding(spec, **changes):
    return replace(spec, encoding=replace(spec.encoding, **changes))


def unquantised_selection(spec, weights, request):
    weights = {name: tensor.to(DEVICE, torch.float32) for name, tensor in weights.items()}
    hidden, cos_sin = request.hidden.float(), spec.cos_sin(DEVICE)[request.positions]
    q = (request.q_latent[-ROWS:].float() @ weights["wq_b.weight"].T).unflatten(1, (-1, 128))
    queries = reference.exact_queries(spec.encoding, q, cos_sin[-ROWS:])
    key, gates = hidden @ weights["wk.weight"].T, hidden[-ROWS:] @ weights["weights_proj.weight"].T
    keys = reference.exact_keys(spec.encoding, key, weights["k_norm.weight"], weights["k_norm.bias"], cos_sin)
    scores = torch.stack([score_reference.score(*row, keys) for row in zip(queries, gates, strict=True)])
    return select_reference.select_topk(scores, torch.arange(TOKENS - ROWS, TOKENS) + 1, TOP_K)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("v32", {}),
        ("v32", {"rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 512}}),
        ("v32", {"rope_scaling": {"type": "yarn", **YARN, "mscale": 0.707, "beta_fast": 16.0}}),
        ("v32", {"rope_scaling": {"type": "yarn", **YARN, "attention_factor": 1.2}}),
        ("v32", {"rope_scaling": {"type": "yarn", **YARN, "truncate": False}}),
        ("v32", {"max_position_embeddings": 2048, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("glm5", {}),
        ("glm5", {"qk_rope_head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 8e6}}),
    ],
)
def test_the_rope_table_is_transformers(model, change):
    values, _, rotary_class = MODELS[model]
    table = IndexerSpec.from_config(values | change).cos_sin(DEVICE)
    positions = torch.tensor([0, 1, 777, 4097, len(table) - 1], device=DEVICE)
    cos, sin = rotary_class(parsed(values | change)).to(DEVICE)(table, positions[None])
    pairs = table.shape[1] // 2
    error = table[positions] - torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], dim=1)
    # The last bit of an fp32 frequency is multiplied by the position.
    assert (error.abs().amax(dim=1) <= 1e-6 + 2e-7 * positions).all()


@models
@pytest.mark.parametrize("hadamard", [False, True])
def test_before_quantisation_the_references_select_what_transformers_does(model, hadamard):
    spec, weights, request, expected = case(model)
    assert torch.equal(
        unquantised_selection(with_encoding(spec, hadamard=hadamard), weights, request), expected
    )


@models
@both_paths
@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.slow
def test_the_module_selects_what_transformers_does_up_to_fp8(model, fused, hadamard):
    spec, weights, request, expected = case(model)
    indexer = loaded_indexer(with_encoding(spec, hadamard=hadamard), weights, fused=fused)
    with counting() as counted:
        indices, _ = request.run(indexer, ROWS)
    assert recall(indices, expected) > RECALL_WITH_FP8
    assert (counted.prepare_launches, counted.score_launches, counted.select_launches) == (2 * fused, 1, 1)


@models
@pytest.mark.slow
def test_the_wrong_rope_layout_fails_both_comparisons(model):
    spec, weights, request, expected = case(model)
    wrong = with_encoding(spec, rope_interleaved=not spec.encoding.rope_interleaved)
    assert recall(unquantised_selection(wrong, weights, request), expected) < RECALL_WITH_WRONG_ROPE
    assert recall(request.run(loaded_indexer(wrong, weights), ROWS)[0], expected) < RECALL_WITH_WRONG_ROPE
