"""V4Indexer and QSAIndexer: chunking, drafts, faults and loading."""

import itertools

import pytest
import torch

from indexfuse import DSAIndexer, IndexerSpec, QSAIndexer, V4Indexer
from indexfuse.indexer.weights import CheckpointError, dequantize_blocks
from indexfuse.tools.models.small import quantize_blocks
from tests.indexer.grouped_support import QSA, SMALL_QSA, SMALL_V4, V4, Sequence, grouped_weights, loaded
from tests.indexer.support import both_paths, recall, relative_error
from tests.support import DEVICE, counting, ints, same_bytes

FP8 = torch.float8_e4m3fn
families = pytest.mark.parametrize("config", [SMALL_V4, SMALL_QSA], ids=["v4", "qsa"])


@pytest.mark.parametrize(
    ("config", "conventions", "cache"),
    [
        (SMALL_V4, {}, {}),
        (SMALL_V4, {"hadamard": True, "pow2_query_scales": True, "pow2_key_scales": True}, {}),
        (SMALL_QSA, {}, {"page_keys": 16}),
        (SMALL_QSA, {}, {"page_keys": 49, "dtype": FP8}),
    ],
)
def test_the_fused_and_split_paths_agree(config, conventions, cache):
    fused, split = (loaded(config, fused=on, **conventions) for on in (True, False))
    sequence, runs = Sequence(fused.spec, 303, **cache), []
    for indexer, launches in ((fused, 2), (split, 0)):
        run = sequence.start(indexer)
        with counting() as counted:
            run.step(range(299), select=False)
            runs.append((run, run.step(range(299, 303))))
        assert (counted.prepare_launches, counted.bad_positions, counted.bad_slots) == (launches, 0, 0)
    (mine, picked), (twin, expected) = runs
    assert relative_error(mine.keys(), twin.keys()) < 0.01
    assert recall(picked, expected) > 0.9 * recall(expected, expected)
    assert same_bytes(mine.state.rows, twin.state.rows)
    assert torch.equal(mine.state.tags, twin.state.tags)
    assert torch.equal(mine.state.origins, twin.state.origins)


@families
@both_paths
def test_rows_that_see_at_most_k_groups_select_them_all_in_order(config, fused):
    indexer = loaded(config, fused=fused)
    picked = Sequence(indexer.spec, 10).start(indexer).step(range(10))
    for position, row in enumerate(picked.tolist()):
        visible = (position + 1) // 4 if config is SMALL_V4 else position + 1
        assert row == [*range(visible), *[-1] * (len(row) - visible)]


@both_paths
def test_qsa_returns_whole_groups_and_then_the_open_tail(fused):
    indexer = loaded(SMALL_QSA, fused=fused)
    run, k = Sequence(indexer.spec, 104).start(indexer), indexer.spec.top_k
    run.step(range(100), select=False)
    for tail, row in zip((1, 2, 3, 0), run.step(range(100, 104)).tolist(), strict=True):
        assert row[: 4 * k] == [start + place for start in sorted(row[: 4 * k : 4]) for place in range(4)]
        assert all(start % 4 == 0 for start in row[: 4 * k : 4])
        assert row[4 * k :] == [*range(100, 100 + tail), *[-1] * (3 - tail)]


@families
def test_every_split_of_nine_tokens_gives_the_cache_of_one_chunk(config):
    """All 256 splits run side by side, as requests that hold the same tokens."""
    splits = [[0, *itertools.compress(range(1, 9), cuts), 9] for cuts in itertools.product((0, 1), repeat=8)]
    indexer = loaded(config)
    run = Sequence(indexer.spec, 9, requests=len(splits)).start(indexer)
    with counting() as counted:
        for turn in range(9):
            chunks = {
                r: range(*edges[turn : turn + 2]) for r, edges in enumerate(splits) if turn + 1 < len(edges)
            }
            run.batch(chunks, select=False)
    pages = run.cache.view(torch.uint8)[run.sequence.table[:, 0].long()]
    assert run.keys().isfinite().all()
    assert torch.equal(pages, pages[:1].expand_as(pages))
    assert (counted.bad_positions, counted.bad_slots) == (0, 0)


@families
@both_paths
@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_a_step_that_ends_no_group_writes_no_key(config, fused, tokens):
    indexer = loaded(config, fused=fused)
    run = Sequence(indexer.spec, 4).start(indexer)
    untouched = run.cache.clone()
    run.step(range(tokens))
    assert same_bytes(run.cache, untouched)


@families
def test_rejected_drafts_leave_no_trace(config):
    cases = list(itertools.product(range(4, 8), range(1, 9)))
    indexer = loaded(config)
    sequence = Sequence(indexer.spec, 24, requests=len(cases) + 1)
    run, plain = sequence.start(indexer, drafts=7), len(cases)
    run.batch({plain: range(24), **{r: range(prefix) for r, (prefix, _) in enumerate(cases)}}, select=False)
    drafts = {r: range(prefix, prefix + 8) for r, (prefix, _) in enumerate(cases)}
    wrong = [place >= accepted for _, accepted in cases for place in range(8)]
    with counting() as counted:
        run.batch(drafts, select=False, wrong=ints(wrong).bool())
        run.batch({r: range(sum(case), 24) for r, case in enumerate(cases)}, select=False)
    pages = run.cache.view(torch.uint8)[sequence.table[:, 0].long()]
    assert torch.equal(pages, pages[plain].expand_as(pages))
    assert counted.bad_positions == 0


@both_paths
def test_the_tail_follows_the_groups_that_a_short_table_holds(fused):
    indexer = loaded(SMALL_QSA, fused=fused)
    sequence = Sequence(indexer.spec, 14, page_keys=2)
    run = sequence.start(indexer)
    sequence.table = sequence.table[:, :1]
    assert run.step(range(14))[-1, :11].tolist() == [*range(8), 12, 13, -1]


@both_paths
def test_padding_by_position_leaves_the_tokens_before_it_in_the_state(fused):
    indexer = loaded(SMALL_QSA, fused=fused)
    run = Sequence(indexer.spec, 4).start(indexer, drafts=0)
    run.step([0, 1, 2, -1, -1, -1], select=False)
    assert run.state.tags[0, :, 0].tolist() == [0, 1, 2]


@families
@both_paths
def test_padding_and_pages_outside_the_pool_write_nothing(config, fused):
    indexer = loaded(config, fused=fused)
    run = Sequence(indexer.spec, 8).start(indexer)
    untouched, state = run.cache.clone(), run.state.tags.clone()
    assert (run.batch({-1: range(8)}) == -1).all()
    assert torch.equal(run.state.tags, state)
    run.sequence.table.fill_(len(run.cache))
    with counting() as counted:
        run.step(range(8))
    assert same_bytes(run.cache, untouched)
    assert counted.bad_slots == 2


@families
@both_paths
def test_an_empty_step(config, fused):
    indexer = loaded(config, fused=fused)
    assert len(Sequence(indexer.spec, 4).start(indexer).step(range(0))) == 0


@families
@both_paths
@pytest.mark.parametrize("name", ["hidden", "positions", "requests", "state", "cache", "block_table"])
def test_a_bad_argument_is_named_and_nothing_is_written(config, fused, name):
    indexer = loaded(config, fused=fused)
    run = Sequence(indexer.spec, 4).start(indexer)
    arguments, untouched = run.arguments({0: range(4)}), run.cache.clone()
    spoiled = indexer.new_state(2) if name == "state" else arguments[name][None]
    with pytest.raises(ValueError, match=name):
        indexer(**arguments | {name: spoiled})
    assert same_bytes(run.cache, untouched)


def test_v4_loads_block_fp8_with_e8m0_scales_under_the_checkpoints_names():
    indexer = loaded(SMALL_V4)
    codes, scales = quantize_blocks(grouped_weights(indexer.spec)["wq_b.weight"])
    scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    assert indexer.load_weights({"layers.2.attn.indexer.wq_b.scale": scales}) == set()
    with pytest.raises(CheckpointError, match=r"wq_b\.scale arrived alone"):
        Sequence(indexer.spec, 4).start(indexer).step(range(4))
    assert indexer.load_weights({"layers.2.attn.indexer.wq_b.weight": codes}) == {"wq_b.weight"}
    assert torch.equal(indexer.wq_b.cpu(), dequantize_blocks(codes, scales).bfloat16())


@pytest.mark.parametrize(("module", "config"), [(DSAIndexer, V4), (V4Indexer, QSA), (QSAIndexer, V4)])
def test_a_module_refuses_another_familys_spec(module, config):
    with pytest.raises(ValueError, match=r"is for .*, but this needs"):
        module(IndexerSpec.from_config(config))


@pytest.mark.parametrize(("module", "config"), [(V4Indexer, SMALL_V4), (QSAIndexer, SMALL_QSA)])
def test_from_config_follows_the_switches(module, config, monkeypatch):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", "1")
    monkeypatch.setenv("INDEXFUSE_HADAMARD", "1")
    indexer = module.from_config(config, device=DEVICE)
    assert (indexer.runs_fused, indexer.spec.encoding.hadamard) == (False, module is V4Indexer)
