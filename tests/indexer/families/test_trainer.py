"""What a trainer needs of the modules: any step size, packed sequences, and no gradient lost in silence."""

import itertools

import pytest
import torch

import indexfuse
from indexfuse import DSAIndexer, IndexerSpec, QSAIndexer
from indexfuse.indexer import packed
from tests.indexer.grouped_support import SMALL_QSA, SMALL_V4, Sequence, loaded
from tests.indexer.support import GLM5, SMALL, SMALL_SIZES, Request, both_paths, loaded_indexer, random_weights
from tests.support import DEVICE, counting, filled_cache, ints, queries, randn, same_bytes

SPEC = IndexerSpec.from_config(SMALL | {"hidden_size": 2048, "index_topk": 8})


@pytest.mark.slow
@both_paths
def test_a_tokens_bytes_do_not_depend_on_its_step(fused):
    indexer, request, results = loaded_indexer(SPEC, fused=fused), Request.random(SPEC, 140), []
    for cuts in ((0, 140), (0, 1, 2, 19, 100, 139, 140)):
        cache = request.new_cache()
        steps = [
            indexer.prepare(q_latent=request.q_latent[tokens], **request.key_arguments(tokens, cache))
            for tokens in itertools.starmap(slice, itertools.pairwise(cuts))
        ]
        results.append(
            [cache, *(torch.cat([step[part].view(torch.uint8) for step in steps]) for part in (0, 1))]
        )
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("config", [SMALL_V4, SMALL_QSA], ids=["v4", "qsa"])
def test_a_groups_bytes_do_not_depend_on_its_step(config):
    indexer = loaded(config)
    indexer.load_weights({name: randn(*each.shape) / 16 for name, each in indexer.checkpoint_tensors().items()})
    sequence = Sequence(indexer.spec, 40)
    sequence.hidden = randn(40, 256, dtype=torch.bfloat16)
    whole, in_steps = sequence.start(indexer), sequence.start(indexer)
    with counting() as counted:
        whole.step(range(40), select=False)
        for positions in (range(1), range(1, 23), range(23, 40)):
            in_steps.step(positions, select=False)
    assert counted.project_launches == 4
    assert same_bytes(whole.cache, in_steps.cache)


def test_packed_sequences_each_get_their_own_picks(monkeypatch):
    monkeypatch.setattr(packed, "CHUNK_TOKENS", 64)
    indexer, lengths = loaded_indexer(SPEC), [3, 0, 66, 10]
    requests = [Request.random(SPEC, length, first_position=0) for length in lengths if length]
    hidden, q_latent = (
        torch.cat([getattr(each, name) for each in (*requests, requests[0])]) for name in ("hidden", "q_latent")
    )
    with counting() as counted:
        picks = indexer.varlen(hidden, q_latent, ints([0, *itertools.accumulate(lengths)]))
    assert (counted.prepare_launches, counted.select_launches) == (2, 2)
    assert counted.bad_pages + counted.bad_slots + counted.nan_rows == 0
    *each_picks, padding = picks.split([3, 66, 10, 3])
    assert (padding == -1).all()
    for request, own in zip(requests, each_picks, strict=True):
        assert torch.equal(own[-3:], request.run(indexer, rows=3)[0])


@pytest.mark.parametrize(
    "config", [SMALL_V4 | {"index_topk": 2}, SMALL_QSA | {"indexer_budget": 8}], ids=["v4", "qsa"]
)
def test_packed_groups_may_span_chunks(config, monkeypatch):
    monkeypatch.setattr(packed, "CHUNK_TOKENS", 16)
    indexer = loaded(config)
    sequence = Sequence(indexer.spec, 22)
    expected, tokens = sequence.start(indexer).step(range(22)), [*range(5), *range(22)]
    if isinstance(indexer, QSAIndexer):
        picks = indexer.varlen(
            sequence.hidden[tokens], ints([0, 5, 27]), rope_positions=sequence.rope_positions[:, tokens]
        )
    else:
        picks = indexer.varlen(sequence.hidden[tokens], sequence.q_latent[tokens], ints([0, 5, 27]))
    assert torch.equal(picks, expected[tokens])


def test_packed_sequences_ignore_torchs_default_device():
    indexer, request, bounds = loaded_indexer(SPEC), Request.random(SPEC, 6), ints([0, 2, 6])
    expected = indexer.varlen(request.hidden, request.q_latent, bounds)
    with torch.device("meta"):
        picks = indexer.varlen(request.hidden, request.q_latent, bounds)
    assert torch.equal(picks, expected)


@pytest.mark.gpu
def test_a_long_sequence_needs_little_memory_beside_its_picks():
    spec = IndexerSpec.from_config(GLM5)
    indexer, request = loaded_indexer(spec), Request.random(spec, 128 << 10, first_position=0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    picks = indexer.varlen(request.hidden, request.q_latent, ints([0, 128 << 10]))
    assert torch.cuda.max_memory_allocated() - before - picks.nbytes < 600 << 20
    assert torch.equal(picks[-4:], request.run(indexer)[0])


@pytest.mark.parametrize(
    ("cu_seqlens", "cause"),
    [
        (torch.tensor([3, 6]), "must start with 0"),
        (torch.tensor([], dtype=torch.int32), "must start with 0"),
        (torch.tensor([0, 4, 2]), "falls from 4 to 2"),
        (torch.tensor([0, 7]), "ends at 7, but hidden has 6"),
        (torch.tensor([[0, 6]]), "cu_seqlens must have shape"),
        (torch.tensor([0.0, 6.0]), "cu_seqlens must be torch.int32"),
        ([0, 6], "cu_seqlens must be a torch.Tensor"),
    ],
)
def test_bad_bounds_are_named(cu_seqlens, cause):
    request = Request.random(SPEC, 6)
    with pytest.raises((TypeError, ValueError), match=cause):
        loaded_indexer(SPEC).varlen(request.hidden, request.q_latent, cu_seqlens)


def test_no_tokens_give_no_picks_and_too_many_are_refused_at_once():
    spec = IndexerSpec.from_config(GLM5 | SMALL_SIZES | {"max_position_embeddings": 5})
    indexer, request = loaded_indexer(spec), Request.random(spec, 8)
    assert indexer.varlen(request.hidden[:0], request.q_latent[:0], ints([0])).shape == (0, spec.top_k)
    with counting() as counted, pytest.raises(ValueError, match=r"a sequence of 6 tokens.*0 to 4"):
        indexer.varlen(request.hidden, request.q_latent, ints([0, 2, 8]))
    assert counted.project_launches == 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda module: module.wq_b.register_forward_hook(lambda *_: None), "merge what wraps wq_b"),
        (lambda module: module.half(), "wq_b.weight must be torch.bfloat16"),
        (lambda module: module.k_norm.bfloat16(), "k_norm.weight must be torch.float32"),
        (lambda module: setattr(module.k_norm.bias, "data", module.k_norm.bias.bfloat16()), "k_norm.bias must"),
        (lambda module: setattr(module, "fused", False), "keep fused set"),
    ],
)
def test_a_module_that_could_not_match_its_engine_refuses(spoil, cause):
    module = DSAIndexer.from_config(SMALL, device=DEVICE, engine="vllm")
    module.load_weights(random_weights(module.spec))
    spoil(module)
    with pytest.raises((TypeError, ValueError), match=f"To match vllm, {cause}"):
        Request.random(module.spec, 8).run(module)


def test_casting_the_trainer_to_bf16_leaves_the_engines_bytes():
    module = DSAIndexer.from_config(SMALL, device=DEVICE, engine="sglang")
    module.load_weights(random_weights(module.spec) | {"k_norm.weight": 1 + randn(128) / 10})
    request = Request.random(module.spec, 8)
    before = request.run(module)
    module.k_norm.bias.grad = torch.zeros_like(module.k_norm.bias)
    torch.nn.Sequential(module).bfloat16()
    assert module.k_norm.bias.grad.dtype == torch.float32
    assert all(map(torch.equal, before, request.run(module)))


def test_an_engine_that_cannot_be_matched_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="engine must be 'sglang' or 'vllm', not 'trtllm'"):
        DSAIndexer.from_config(SMALL, engine="trtllm")
    with pytest.raises(ValueError, match="QSA has no deterministic mode"):
        QSAIndexer.from_config(SMALL_QSA, engine="vllm")
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    with pytest.raises(ValueError, match="With DISABLE_DSA_INDEXER_FUSION set"):
        DSAIndexer.from_config(SMALL, engine="sglang")


def prepared(wants_gradient):
    request = Request.random(SPEC, 2)
    request.hidden.requires_grad_(wants_gradient)
    arguments = request.key_arguments(slice(None), request.new_cache())
    return loaded_indexer(SPEC).prepare(q_latent=request.q_latent, **arguments)[1]


def scored(wants_gradient):
    (q_fp8, weights), out = queries(1, 4), randn(1, 64)
    indexfuse.score_paged(q_fp8, weights.requires_grad_(wants_gradient), *filled_cache([9]), ints([9]), out=out)
    return out


def attended(wants_gradient):
    keys = randn(1, 4, 576, dtype=torch.bfloat16).requires_grad_(wants_gradient)
    return indexfuse.sparse_attention(
        *randn(1, 1, 576, dtype=torch.bfloat16).split(512, 2), keys, ints([[1]]), 1
    )


@pytest.mark.parametrize(
    ("call", "name"),
    [(prepared, "DSAIndexer.prepare"), (scored, "score_paged"), (attended, "sparse_attention")],
)
def test_a_backward_pass_fails_instead_of_leaving_our_inputs_out(call, name):
    assert not call(False).requires_grad
    with torch.no_grad():
        assert not call(True).requires_grad
    loss = call(True).sum() + randn(1).requires_grad_().sum()
    with pytest.raises(NotImplementedError, match=f"indexfuse's {name} has no backward pass"):
        loss.backward()


def test_picks_need_no_gradient_and_a_projection_alone_has_one():
    indexer, request = loaded_indexer(SPEC), Request.random(SPEC, 2)
    request.q_latent.requires_grad_()
    assert indexer.varlen(request.hidden, request.q_latent, ints([0, 2]))[1, :3].tolist() == [0, 1, -1]
    indexer.wq_b(request.q_latent).sum().backward()
    torch.testing.assert_close(request.q_latent.grad[0], indexer.wq_b.weight.sum(0), atol=0.02, rtol=0.02)
