"""V4's and QSA's references and modules against transformers' indexers, at the models' real sizes."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

from indexfuse import IndexerSpec
from indexfuse.kernels.grouped import reference as reference_groups
from indexfuse.kernels.score import reference as score_reference
from indexfuse.kernels.select import reference as select_reference
from tests.indexer.grouped_support import QSA, V4, Sequence, grouped_weights, loaded
from tests.indexer.support import both_paths
from tests.support import DEVICE, counting

# Only top-k and the context are scaled down.
TOKENS, TOP_K, ROWS = 403, 24, 6
CONFIGS = {"v4": V4 | {"index_topk": TOP_K}, "qsa": QSA | {"indexer_budget": 4 * TOP_K}}
V4_NAMES = {
    "wq_b.weight": "q_b_proj.weight",
    "weights_proj.weight": "scorer.weights_proj.weight",
    "compressor.wkv.weight": "kv_proj.weight",
    "compressor.wgate.weight": "gate_proj.weight",
    "compressor.ape": "position_bias",
    "compressor.norm.weight": "kv_norm.weight",
}


def parsed(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


@functools.cache
def case(model):
    """A spec, weights, a sequence, and the sets that transformers selects for its last rows."""
    config, spec = parsed(CONFIGS[model]), IndexerSpec.from_config(CONFIGS[model])
    weights, sequence = grouped_weights(spec), Sequence(spec, TOKENS)
    hidden = sequence.hidden[None].float()
    if model == "v4":
        indexer = v4.DeepseekV4Indexer(config).to(DEVICE)
        indexer.load_state_dict({V4_NAMES[name]: tensor for name, tensor in weights.items()})
        positions = torch.arange(TOKENS, device=DEVICE)[None]
        rows = indexer(hidden, sequence.q_latent[None].float(), positions, None, 0)[0, -ROWS:]
    else:
        indexer = qwen.Qwen4ExpTextQSAIndexer(config, 0).to(DEVICE)
        indexer.load_state_dict(weights)
        cos_sin = qwen.Qwen4ExpTextRotaryEmbedding(config).to(DEVICE)(hidden, sequence.rope_positions[:, None])
        causal = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=DEVICE).tril()
        rows = [row.nonzero().flatten() for row in indexer(hidden, cos_sin, causal, None)[0, 0, -ROWS:]]
    weights = {name: tensor.to(DEVICE, torch.float32) for name, tensor in weights.items()}
    return spec, weights, sequence, [set(row.tolist()) for row in rows]


def as_sets(picked):
    return [set(row) - {-1} for row in picked.tolist()]


def shared(picked, expected):
    return sum(len(a & b) for a, b in zip(as_sets(picked), expected, strict=True)) / sum(map(len, expected))


def select(queries, gates, keys):
    scores = torch.stack([score_reference.score(*row, keys) for row in zip(queries, gates, strict=True)])
    return select_reference.select_topk(scores, (torch.arange(TOKENS - ROWS, TOKENS) + 1) // 4, TOP_K)


def exact_v4(spec, weights, sequence):
    hidden, cos_sin, groups = sequence.hidden.float(), spec.cos_sin(DEVICE), TOKENS // 4
    rows = hidden @ torch.cat([weights["compressor.wkv.weight"], weights["compressor.wgate.weight"]]).T
    members = 4 * torch.arange(groups, device=DEVICE)[:, None] + torch.arange(-4, 4, device=DEVICE)
    parameters = weights["compressor.ape"], weights["compressor.norm.weight"]
    pooled = reference_groups.pool_v4(spec.encoding, rows[members], members >= 0, *parameters)
    keys = reference_groups.exact_v4(spec.encoding, pooled, cos_sin[members[:, 4]])
    q = (sequence.q_latent[-ROWS:].float() @ weights["wq_b.weight"].T).unflatten(1, (-1, 128))
    queries = reference_groups.exact_v4(spec.encoding, q, cos_sin[TOKENS - ROWS : TOKENS, None])
    return select(queries, hidden[-ROWS:] @ weights["weights_proj.weight"].T, keys)


def exact_qsa(spec, weights, sequence):
    def exact(vectors, name, coordinates):
        return reference_groups.exact_qsa(
            spec.encoding, vectors, weights[f"{name}_layernorm.weight"], spec.cos_sin(DEVICE), coordinates
        )

    both = (sequence.hidden.float() @ weights["index_qk_proj.weight"].T).unflatten(1, (-1, 128))
    whole = TOKENS // 4 * 4
    means = both[:whole, -1].unflatten(0, (-1, 4)).mean(dim=1, keepdim=True)
    keys = exact(means, "k", sequence.rope_positions[:, :whole:4])[:, 0]
    queries = exact(both[-ROWS:, :-1], "q", sequence.rope_positions[:, -ROWS:])
    groups = select(queries, queries.new_ones(ROWS, spec.heads), keys)
    return reference_groups.expand_groups(groups, torch.arange(TOKENS - ROWS, TOKENS, device=DEVICE) + 1)


@pytest.mark.parametrize("model", CONFIGS)
def test_a_released_config_and_transformers_form_of_it_give_one_spec(model):
    assert IndexerSpec.from_config(parsed(CONFIGS[model])) == IndexerSpec.from_config(CONFIGS[model])


@pytest.mark.parametrize(("model", "hadamard"), [("v4", False), ("v4", True), ("qsa", False)])
def test_before_rounding_the_references_select_what_transformers_does(model, hadamard):
    spec, weights, sequence, expected = case(model)
    spec = replace(spec, encoding=replace(spec.encoding, hadamard=hadamard))
    assert as_sets((exact_v4 if model == "v4" else exact_qsa)(spec, weights, sequence)) == expected


def test_plain_rope_in_place_of_mrope_fails_that_comparison():
    spec, weights, sequence, expected = case("qsa")
    wrong = replace(spec, encoding=replace(spec.encoding, mrope_pairs=(0, 0)))
    assert shared(exact_qsa(wrong, weights, sequence), expected) < 0.9


@both_paths
@pytest.mark.parametrize(("model", "least"), [("v4", 0.92), ("qsa", 0.98)])
@pytest.mark.slow
def test_the_modules_select_what_transformers_does_up_to_rounding(model, least, fused):
    *_, sequence, expected = case(model)
    run = sequence.start(loaded(CONFIGS[model], fused=fused))
    run.step(range(TOKENS - ROWS), select=False)
    with counting() as counted:
        picked = run.step(range(TOKENS - ROWS, TOKENS))
    assert shared(picked, expected) > least
    assert (counted.prepare_launches, counted.score_launches, counted.select_launches) == (fused, 1, 1)
