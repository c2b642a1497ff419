"""The plugin against vLLM's real loader, attention layer and metadata builder, on the CPU."""
# ruff: noqa: F811

import collections
import operator
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from indexfuse.hooks.seams import make_seam
from tests.patches.support import Watched
from tests.patches.vllm.support import (
    K_CACHE,
    PAGES,
    STOCK,
    Reached,
    build_layer,
    build_metadata,
    is_stock,
    listen,
    outcome,
    start,  # noqa: F401
    stop,
)

# isort: split
from vllm import ModelRegistry
from vllm.config import LoRAConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.launchers import frontend_selection
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import indexer_topk
from vllm.models.deepseek_v32 import attention
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker import gpu_worker

import indexfuse
from indexfuse.hooks.agreement import DisagreementError
from indexfuse.hooks.patcher import State
from indexfuse.kernels.front import reference
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.common.fault_log import FaultLog
from indexfuse.patches.common.harness.driver import Copies
from indexfuse.patches.vllm import steps
from indexfuse.patches.vllm.harness import dsa_probe, probe
from indexfuse.plugin.entry import startup_of
from indexfuse.plugin.startup import StartupError
from indexfuse.settings import SettingsError
from indexfuse.tools.verify import checks
from indexfuse.tools.verify.inspector import Inspector
from indexfuse.tools.verify.records import Answers, RunFolder, Stage
from tests.patches.support import TOP_K
from tests.support import counting, filled_cache, ints, queries


def test_off_applies_no_patch(start, monkeypatch):
    monkeypatch.delenv("INDEXFUSE_ENABLE")
    start()
    assert (startup_of("vllm").patcher.outcomes, is_stock()) == ({}, True)


def test_every_patch_binds_and_can_be_undone(start, caplog, monkeypatch):
    listen(caplog, monkeypatch)
    start()
    lines = [record.message for record in caplog.records if record.name == "vllm.indexfuse"]
    assert lines[0].endswith(": dsa-indexer applied (fused, plain basis).")
    assert max(map(len, lines)) <= 80
    assert not is_stock()
    startup_of("vllm").patcher.undo()
    assert is_stock()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], None),
        (["--indexfuse"], {"enable": True}),
        (["--additional-config", '{"indexfuse": {"strict": "yes"}}'], {"enable": True, "strict": True}),
        (["--additional-config", '{"indexfuse": {"enable": false}}'], {"enable": False}),
    ],
)
def test_settings_enter_the_config_and_its_cache_key(monkeypatch, flags, expected):
    monkeypatch.setenv("INDEXFUSE_ENABLE", "0")
    monkeypatch.setattr("vllm.engine.arg_utils.current_platform.pre_register_and_update", lambda *_: None)
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "cpu")
    arguments = AsyncEngineArgs.from_cli_args(
        AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    )
    monkeypatch.setattr(EngineArgs, "create_model_config", stop)
    monkeypatch.setattr("vllm.engine.arg_utils.maybe_override_with_speculators", stop)
    with pytest.raises(Reached):
        arguments.create_engine_config()
    options = arguments.additional_config.get("indexfuse")
    assert (options and {name: options[name] for name in expected}) == expected
    is_on = bool(expected and expected["enable"])
    assert arguments.additional_config.get("indexfuse_version") == (indexfuse.__version__ if is_on else None)


@pytest.mark.parametrize(
    ("variables", "frontend"),
    [
        ({"VLLM_USE_RUST_FRONTEND": "auto"}, "python"),
        ({"VLLM_USE_RUST_FRONTEND": "auto", "VLLM_PLUGINS": ""}, "rust"),
        ({"VLLM_USE_RUST_FRONTEND": "1"}, "rust"),
    ],
)
def test_an_installed_plugin_keeps_auto_on_the_python_front_end(monkeypatch, variables, frontend):
    """vLLM's rule, as docs/configuration.md gives it."""
    for name, value in {**variables, "VLLM_RUST_FRONTEND_PATH": "vllm-rs"}.items():
        monkeypatch.setenv(name, value)
    text_model = frontend_selection.ModelFacts("generate", False, False, False)
    monkeypatch.setattr(frontend_selection, "lookup_model_facts", lambda arguments: text_model)
    monkeypatch.setattr(frontend_selection, "rust_dry_run", lambda *_: None)
    decision = frontend_selection.resolve_frontend(SimpleNamespace(api_server_count=1))
    reason = "general-plugin: indexfuse" if frontend == "python" else None
    assert (decision.frontend, decision.reason) == (frontend, reason)


def test_options_alone_turn_a_worker_on(start, monkeypatch):
    monkeypatch.delenv("INDEXFUSE_ENABLE")
    start(change=lambda config: config.additional_config.update(indexfuse={"split": True}))
    assert outcome().detail.startswith("split path")


@pytest.mark.parametrize(("tokens", "path"), [("2048", "fused below 2048 tokens"), ("0", "fused")])
def test_the_line_is_true_for_the_steps_whose_hidden_states_are_sharded(start, monkeypatch, tokens, path):
    monkeypatch.setenv("VLLM_RESIDUAL_SP_MIN_TOKENS", tokens)
    start(change=setting("parallel_config", "tensor_parallel_size", 2))
    assert startup_of("vllm").report.headline().endswith(f"({path}, plain basis)")


def test_lora_keeps_the_front_that_applies_adapters(start):
    start(change=lambda config: setattr(config, "lora_config", LoRAConfig()))
    assert outcome().detail.startswith("the engine's front: LoRA")
    assert dict(vars(attention.DeepseekV32Attention)) == STOCK[1]
    assert attention.sparse_attn_indexer is not STOCK[0]


def test_context_parallelism_runs_stock(start):
    start(change=lambda config: setattr(config.parallel_config, "decode_context_parallel_size", 2))
    assert (outcome().state, "context parallelism" in outcome().detail, is_stock()) == (
        State.FAILED,
        True,
        True,
    )


def setting(section, name, value):
    return lambda config: setattr(operator.attrgetter(section)(config), name, value)


@pytest.mark.parametrize(
    ("change", "state", "detail"),
    [
        (
            setting("kernel_config", "sparse_indexer_topk_backend", "torch"),
            State.FAILED,
            "=torch keeps the engine's",
        ),
        (
            setting("attention_config", "indexer_logits_dtype", "bfloat16"),
            State.APPLIED,
            "selection alone: indexer_",
        ),
        (setting("model_config", "dtype", torch.float16), State.APPLIED, "selection alone: torch.float16"),
        (setting("offload_config.uva", "cpu_offload_gb", 1), State.APPLIED, "the engine's front: offloaded"),
    ],
)
def test_an_operators_choice_holds_and_is_named(start, change, state, detail):
    start(change=change)
    assert (outcome().state, detail in outcome().detail) == (state, True)


def test_an_operators_cap_on_scores_holds_for_ours(start, monkeypatch):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "64")
    start()
    assert outcome().result.scratch_bytes == 64 << 20


def test_an_fp4_cache_gets_the_selection_alone_and_is_never_read(start, tmp_path, monkeypatch):
    monkeypatch.setattr("indexfuse.patches.vllm.start.dsa_indexer_uses_fp4", lambda config: True)
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: None)
    worker = start()
    build_layer(worker.vllm_config, tmp_path, monkeypatch).indexer.k_cache.kv_cache = torch.zeros(2, 64, 68)
    with counting() as counted:
        worker.compile_or_warm_up_model()
    assert (outcome().detail, counted.select_launches) == ("selection alone: an FP4 index cache", 2)


def test_micro_batches_are_refused_only_where_layers_share_selections(start):
    start("glm-5", setting("parallel_config", "enable_dbo", True))
    assert (outcome().state, outcome("shared-selections").state) == (State.APPLIED, State.NOT_NEEDED)
    with pytest.raises(SettingsError, match="Drop --enable-dbo"):
        start("glm-5.2", setting("parallel_config", "enable_dbo", True))


def test_micro_batches_keep_their_multiprocessors(start, monkeypatch):
    monkeypatch.setattr(steps.deep_gemm, "get_num_sms", lambda: 112)
    config, counts = start().vllm_config, []
    metadata, *_ = build_metadata(config, torch.zeros(1, PAGES).int(), [range(9, 10)])
    for slices in (None, []):
        with set_forward_context({K_CACHE: metadata}, config, ubatch_slices=slices):
            counts.append(steps.step_of(K_CACHE, outcome().result).multiprocessors)
    assert counts == [None, 112]


def test_an_elastic_job_hands_its_choices_on_to_the_ranks_that_join(start, monkeypatch):
    from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor

    stores = collections.defaultdict(torch.distributed.HashStore)
    monkeypatch.setattr(
        "vllm.distributed.utils.get_cached_tcp_store_client", lambda address, port: stores[port]
    )

    def elastic(port):
        return lambda config: vars(config.parallel_config).update(
            enable_elastic_ep=True, _coord_store_port=port
        )

    start(change=elastic(1))
    request = SimpleNamespace(new_data_parallel_master_ip="", coord_store_port=2)
    with pytest.raises(Reached):
        ElasticEPScalingExecutor.prepare_reconfiguration(
            SimpleNamespace(_wait_for_group_cleanup=stop), request, False
        )
    monkeypatch.setenv("INDEXFUSE_SELECTION_ONLY", "1")
    with pytest.raises(DisagreementError, match=r"this rank has .*selection alone"):
        start(change=elastic(2))


def test_a_draft_model_beyond_our_limits_runs_stock(start, tmp_path, monkeypatch, caplog):
    listen(caplog, monkeypatch)
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: None)
    worker = start()
    build_layer(worker.vllm_config, tmp_path, monkeypatch).indexer.topk_tokens = 4096
    with counting() as counted:
        worker.compile_or_warm_up_model()
    assert (counted.select_launches, "draft model's indexer cannot be replaced" in caplog.text) == (0, True)


def test_hadamard_is_not_mixed_with_the_stock_front(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_HADAMARD", "1")
    start(change=lambda config: setattr(config.parallel_config, "tensor_parallel_size", 2))
    assert ("tensor parallelism" in outcome().detail, is_stock()) == (True, True)


def test_another_basis_is_refused_when_pages_are_shared(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_HADAMARD", "1")
    with pytest.raises(SettingsError, match="--kv-transfer-config"):
        start(change=lambda config: setattr(config, "kv_transfer_config", object()))


def run_scoring_op(config, metadata, q_fp8, weights, cache):
    buffer = torch.full((len(q_fp8) + 1, TOP_K), -7, dtype=torch.int32)
    with set_forward_context(metadata and {K_CACHE: metadata}, config):
        attention.sparse_attn_indexer(
            *(weights, K_CACHE, cache.view(-1, 64, 132), q_fp8, None, None, weights, 128, "ue8m0", TOP_K, 128),
            *(PAGES * 64, 0, buffer, True, False, False, ""),
        )
    assert (buffer[-1] == -7).all()
    return buffer[:-1]


@pytest.mark.parametrize(
    ("spans", "drafts"),
    [
        pytest.param([range(299, 300), range(9, 10)], 0, id="decode"),
        pytest.param([range(298, 300), range(70, 72)], 1, id="drafts"),
        pytest.param([range(297, 300), range(70, 72)], 2, id="flattened drafts"),
        pytest.param([range(298, 300), range(70, 72), range(0)], 1, id="padded drafts"),
        pytest.param([range(99, 100), range(60, 69), range(5)], 0, id="mixed"),
    ],
)
@pytest.mark.parametrize("logits_mib", ["512", "0"], ids=["whole", "cut up"])
def test_rows_follow_the_real_metadata(start, monkeypatch, spans, drafts, logits_mib):
    monkeypatch.setenv("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", logits_mib)
    config = start().vllm_config
    cache, table = filled_cache([span.stop for span in spans], PAGES)
    metadata, requests, positions = build_metadata(config, table, spans, drafts)
    q_fp8, weights = queries(len(positions) + 2, 64)
    with counting() as counted:
        picked = run_scoring_op(config, metadata, q_fp8, weights, cache)
    expected = select_reference.topk_paged(
        q_fp8[:-2], weights[:-2], cache, table, positions + 1, TOP_K, requests=requests
    )
    assert torch.equal(picked[:-2], expected)
    assert (picked[-2:] == -1).all()
    assert counted.select_launches > 0
    assert counted.bad_pages == 0


def test_shardq_ranks_each_select_their_own_rows(start, monkeypatch):
    shardq = pytest.importorskip("vllm.v1.attention.ops.shardq")
    config = start().vllm_config
    config.attention_config.sparse_mla_shard_q_min_tokens = 4
    spans = [range(199, 200), range(80, 93), range(3)]
    cache, table = filled_cache([span.stop for span in spans], PAGES)
    q_fp8, weights = queries(17, 64)
    covered = []
    for rank in range(2):
        monkeypatch.setattr(
            shardq, "get_tp_group", lambda rank=rank: SimpleNamespace(world_size=2, rank_in_group=rank)
        )
        metadata, requests, positions = build_metadata(config, table, spans, use_shardq=True)
        ours = metadata.prefill.shardq_gather_indices
        expected = select_reference.topk_paged(
            q_fp8, weights, cache, table, positions + 1, TOP_K, requests=requests
        )
        picked = run_scoring_op(config, metadata, q_fp8, weights, cache)
        assert torch.equal(picked[: len(ours)], expected[ours])
        covered += ours.tolist()
    assert sorted(covered) == [0, *range(17)]


def test_profiling_reserves_the_scratch_cap_and_nothing_else(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SCRATCH_MIB", "32")
    config = start().vllm_config
    inputs = (*queries(2, 64), filled_cache([1])[0])
    with torch.profiler.profile(profile_memory=True) as profile:
        run_scoring_op(config, None, *inputs)
    assert [size for event in profile.events() if (size := event.self_cpu_memory_usage) > 2**20] == [32 << 20]


def inspect_two_steps(config, tmp_path, monkeypatch, request, matched_engine=None):
    """What verify finds in a prefill and in a mixed step of the real layer."""
    layer = build_layer(config, tmp_path, monkeypatch)
    seen, select = {}, attention.sparse_attn_indexer

    def remember_queries(*arguments, **options):
        seen.update(q_latent=arguments[0], q_fp8=arguments[3], weights=arguments[6])
        return select(*arguments, **options)

    # It wraps our patch, and so must go before that does.
    request.addfinalizer(lambda: setattr(attention, "sparse_attn_indexer", select))
    attention.sparse_attn_indexer = remember_queries
    folder, table = RunFolder(tmp_path), torch.randperm(2 * PAGES).view(2, PAGES).int()
    folder.set_stage(Stage("test", str(tmp_path)))
    inspector = Inspector(folder)
    inspector.matched_engine = matched_engine
    for spans, prefilling in [
        ([range(TOP_K + 2), range(2)], [True, True]),
        ([range(TOP_K + 2, TOP_K + 3), range(2, 5)], [False, True]),
    ]:
        metadata, _, positions = build_metadata(config, table, spans)
        batch = SimpleNamespace(num_reqs=2, num_draft_tokens=0, positions=positions, is_padding=None)
        batch.num_scheduled_tokens, batch.is_prefilling_np = np.array([*map(len, spans)]), np.array(prefilling)
        state = SimpleNamespace(
            input_batch=batch,
            attn_metadata={K_CACHE: metadata, layer.layer_name: None},
            slot_mappings_by_layer=dict.fromkeys((K_CACHE, layer.layer_name), metadata.slot_mapping),
        )
        hidden = torch.randn(len(positions), 256, dtype=torch.bfloat16)
        assert inspector.begin_step()
        with set_forward_context(state.attn_metadata, config, slot_mapping=state.slot_mappings_by_layer):
            layer(positions, hidden)
        tensors = {
            **seen,
            "hidden": hidden,
            "positions": positions,
            "indices": layer.topk_indices_buffer.clone(),
        }
        step = probe.Batch(SimpleNamespace(vllm_config=config, execute_model_state=state))
        inspector.end_step(
            step.kind, [dsa_probe.describe(step, 0, layer, Copies(tensors, replayed=len(positions) < 8))]
        )
    folder.finish(Answers("", "none", 0, 0, 0, False))
    return folder.read().steps


@pytest.mark.slow
def test_a_module_repeats_the_deterministic_modes_keys_and_picks(start, tmp_path, monkeypatch, request):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    steps = inspect_two_steps(start().vllm_config, tmp_path, monkeypatch, request, "vllm")
    assert [step.layers[0].parity for step in steps] == ["", ""]


@pytest.mark.parametrize(("model", "split"), [("deepseek-v3.2", "0"), ("glm-5", "0"), ("glm-5", "1")])
def test_the_real_layer_selects_through_our_kernels(start, tmp_path, monkeypatch, request, model, split):
    monkeypatch.setenv("DISABLE_DSA_INDEXER_FUSION", split)
    steps = inspect_two_steps(start(model).vllm_config, tmp_path, monkeypatch, request)
    fused = int(split == "0")
    counts = [
        (step.kind, step.counters["project_launches"], step.counters["prepare_launches"]) for step in steps
    ]
    assert counts == [("prefill", 0, fused), ("mixed", fused, fused)]
    layers = [step.layers[0] for step in steps]
    assert [len(layer.rows) for layer in layers] == [2, 1]
    assert not any(layer.malformed_rows or layer.unordered_rows or layer.replay_difference for layer in layers)
    assert max(row.shortfall for layer in layers for row in layer.rows) < 1e-5
    assert max(row.score_error for layer in layers for row in layer.rows) < checks.MAX_SCORE_ERROR


def test_sharded_hidden_states_take_the_front_that_gathers(start, tmp_path, monkeypatch):
    config = start().vllm_config
    layer = build_layer(config, tmp_path, monkeypatch)
    monkeypatch.setattr(attention, "sp_all_gather", lambda shard: torch.cat([shard, shard]))
    metadata, _, positions = build_metadata(config, torch.arange(PAGES).int()[None], [range(4)])
    slots = dict.fromkeys((K_CACHE, layer.layer_name), metadata.slot_mapping)
    with (
        set_forward_context({K_CACHE: metadata, layer.layer_name: None}, config, slot_mapping=slots),
        counting() as counted,
    ):
        layer(positions, torch.randn(2, 256, dtype=torch.bfloat16))
    assert (counted.prepare_launches, counted.select_launches) == (0, 1)
    assert layer.topk_indices_buffer[3, :5].tolist() == [0, 1, 2, 3, -1]
    assert reference.cache_views(layer.indexer.k_cache.kv_cache.flatten(1))[1][0, :4].all()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_verify_follows_a_step_whose_rows_the_ranks_share(start, tmp_path, monkeypatch, request, rank):
    shardq = pytest.importorskip("vllm.v1.attention.ops.shardq")
    # vLLM's own front runs here, with a program for each head of each token.
    config = start(index_n_heads=4).vllm_config
    config.attention_config.sparse_mla_shard_q_min_tokens = 4
    monkeypatch.setattr(shardq, "get_tp_group", lambda: SimpleNamespace(world_size=2, rank_in_group=rank))
    layer, tokens = build_layer(config, tmp_path, monkeypatch), TOP_K + 9
    hidden = F.pad(torch.randn(tokens, 256, dtype=torch.bfloat16), (0, 0, 0, 1))
    projected = torch.cat([layer.fused_qkv_a_proj(hidden)[0], layer.indexer.wk_weights_proj(hidden)[0]], dim=1)
    monkeypatch.setattr(attention, "sp_all_gather", lambda shard: projected)
    monkeypatch.setattr(dsa_probe, "tensor_model_parallel_all_gather", lambda *_: hidden.view(torch.uint8))

    def wrap(target):
        return lambda handler: request.addfinalizer(make_seam(target, handler, None).install())

    tap, watched = probe.LayerTap(target_layers=1), Watched(tmp_path)
    dsa_probe.watch(SimpleNamespace(wrap=wrap), tap)
    tap.prepare(hidden.device)
    table = torch.arange(PAGES).int()[None]
    metadata, _, positions = build_metadata(config, table, [range(tokens)], use_shardq=True)
    batch = SimpleNamespace(num_reqs=1, num_draft_tokens=0, positions=positions, is_padding=None)
    batch.num_scheduled_tokens, batch.is_prefilling_np = np.array([tokens]), np.array([True])
    slots = dict.fromkeys((K_CACHE, layer.layer_name), metadata.slot_mapping)
    state = SimpleNamespace(
        input_batch=batch,
        attn_metadata={K_CACHE: metadata, layer.layer_name: None},
        slot_mappings_by_layer=slots,
    )
    watched.inspector.begin_step()
    tap.start()
    with set_forward_context(state.attn_metadata, config, slot_mapping=slots):
        layer(positions, hidden.chunk(2)[rank])
    copies = replace(tap.stop()[0], replayed=True)
    step = probe.Batch(SimpleNamespace(vllm_config=config, execute_model_state=state))
    described = dsa_probe.describe(step, 0, layer, copies)
    assert 0 < len(described.own_rows) < tokens
    watched.inspector.end_step(step.kind, [described])
    (record,) = watched.records()[0].layers
    assert (record.malformed_rows, record.replay_difference, record.selections) == (0, "", "")
    assert len(record.rows) == (described.own_rows >= TOP_K).sum()
    assert all(row.shortfall < 1e-5 and row.score_error < checks.MAX_SCORE_ERROR for row in record.rows)


@pytest.mark.slow
def test_warm_up_runs_every_kernel_and_leaves_the_cache_alone(start, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: "captured")
    worker = start()
    layer = build_layer(worker.vllm_config, tmp_path, monkeypatch)
    with counting() as counted:
        assert worker.compile_or_warm_up_model() == "captured"
    assert (counted.project_launches, counted.prepare_launches, counted.select_launches) == (3, 6, 8)
    assert not layer.indexer.k_cache.kv_cache.any()


def test_the_fault_log_ignores_the_steps_of_the_warm_up(start, monkeypatch):
    polls = []
    monkeypatch.setattr(FaultLog, "poll", lambda self: polls.append(self))
    monkeypatch.setattr(gpu_worker.Worker, "execute_model", lambda self, scheduler_output: None)
    monkeypatch.setattr(gpu_worker.Worker, "compile_or_warm_up_model", lambda self: self.execute_model(step))
    worker, step = start(), SimpleNamespace(total_num_scheduled_tokens=1)
    worker.compile_or_warm_up_model()
    assert not polls
    worker.execute_model(step)
    assert len(polls) == 1


def test_selection_alone_leaves_the_front_and_the_scorer_to_vllm(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_SELECTION_ONLY", "1")
    start()
    assert (outcome().detail, is_stock()) == ("selection alone: INDEXFUSE_SELECTION_ONLY is set", True)
    scores, lengths, out = torch.randn(2, 90), ints([[90], [3]]), torch.full((2, TOP_K), 7, dtype=torch.int32)
    object.__new__(indexer_topk.SparseIndexerTopk).forward(scores, lengths, 1, out, TOP_K, 90)
    assert torch.equal(out, select_reference.select_topk(scores, lengths[:, 0], TOP_K))


def test_rocm_gets_the_selection_alone_inside_its_own_op(start, monkeypatch):
    from vllm.models.deepseek_v32.amd.model import DeepseekV32ForCausalLM as RocmModel
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(type(ModelRegistry), "resolve_model_cls", lambda *_, **__: (RocmModel, ""))
    config = start().vllm_config
    assert outcome().detail == "selection alone: not a Hopper GPU"
    scores, spans = torch.randn(4, 200), [range(99, 100), range(70, 73)]
    # What needs an AMD GPU: the gather and both scorers.
    monkeypatch.setattr(rocm, "current_workspace_manager", MagicMock())
    rocm.current_workspace_manager().get_simultaneous.return_value = scores, scores
    monkeypatch.setattr(rocm, "cp_gather_indexer_k_quant_cache_triton", MagicMock())
    monkeypatch.setattr(rocm, "rocm_fp8_paged_mqa_logits", lambda *_, **__: scores[:1])
    monkeypatch.setattr(rocm, "rocm_fp8_mqa_logits", lambda *_, **__: scores[1:])
    cache, table = filled_cache([span.stop for span in spans], PAGES)
    metadata, _, positions = build_metadata(config, table, spans)
    (q_fp8, weights), out = queries(4, 64), torch.full((4, TOP_K), 7, dtype=torch.int32)
    with set_forward_context({K_CACHE: metadata}, config):
        rocm.rocm_aiter_sparse_attn_indexer(
            *(weights, K_CACHE, cache.view(-1, 64, 132), q_fp8, None, weights, 128, "ue8m0", TOP_K, 128),
            *(PAGES * 64, 200, out),
            skip_k_cache_insert=True,
        )
    assert torch.equal(out, select_reference.select_topk(scores, positions + 1, TOP_K))


def test_a_changed_target_leaves_stock_whole_or_stops_a_strict_start(start, monkeypatch):
    def with_new_parameter(self, positions, q_c, index_q_fp4, index_weights_out): ...

    monkeypatch.setattr(attention.DeepseekV32Attention, "_sparse_indexer_and_attn", with_new_parameter)
    start()
    assert (outcome().state, "has no parameter index_q_fp8" in outcome().detail) == (State.FAILED, True)
    assert (attention.sparse_attn_indexer, attention.DeepseekV32Attention.forward) == (
        STOCK[0],
        STOCK[1]["forward"],
    )
    monkeypatch.setenv("INDEXFUSE_STRICT", "1")
    with pytest.raises(StartupError, match="index_q_fp8"):
        start()
