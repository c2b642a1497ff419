"""The plugin against SGLang's real loader, classes and metadata, with kernels in the interpreter."""
# ruff: noqa: F811

import argparse
import copy
import functools
import inspect
import logging
import os
import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import save_file

from tests.patches.sglang.support import Server, build_indexer, is_stock, load_fused, outcome, start  # noqa: F401
from tests.patches.support import TOP_K

# isort: split
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
from sglang.srt.model_loader.loader import ShardedStateLoader
from sglang.srt.server_args import ServerArgs

from indexfuse import IndexerSpec, patches
from indexfuse.hooks import Unsupported
from indexfuse.hooks.patcher import State
from indexfuse.hooks.specs import collect_patches, plugin_manager
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.weights import CheckpointError, dequantize_blocks
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Projector
from indexfuse.kernels.select import reference as select_reference
from indexfuse.patches.common import self_check
from indexfuse.patches.sglang.harness import dsa_probe, probe
from indexfuse.patches.sglang.start import write_keys
from indexfuse.plugin.entry import startup_of
from indexfuse.plugin.startup import StartupError
from indexfuse.settings import SettingsError
from indexfuse.tools.verify import checks
from indexfuse.tools.verify.inspector import Inspector
from indexfuse.tools.verify.records import Answers, RunFolder, Stage
from indexfuse.tools.verify.truth import indexer_tensors
from tests.indexer.support import SMALL
from tests.support import ROOT, TARGET, counting


def test_the_flag_turns_the_plugin_on_for_the_workers(monkeypatch):
    monkeypatch.setenv("INDEXFUSE_ENABLE", "0")
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parser.parse_args(["--model-path", "any", "--indexfuse"])
    assert os.environ["INDEXFUSE_ENABLE"] == "1"


def test_the_manuals_third_party_patch(start, install, monkeypatch, caplog):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    # A process lists its extensions only once.
    monkeypatch.setattr(startup_of("sglang"), "patches", [])
    install("my_patches", example)
    startup_of("sglang").patches = collect_patches(plugin_manager(patches), "sglang")
    with caplog.at_level(logging.INFO):
        build_indexer(start())
    assert "announce-indexers applied" in caplog.text
    assert f"Layer 0 keeps {TOP_K} keys" in caplog.text


def test_off_changes_nothing(start, monkeypatch):
    monkeypatch.delenv("INDEXFUSE_ENABLE")
    start()
    assert outcome() is None
    assert is_stock()


@pytest.mark.parametrize(
    ("model", "variables", "arguments", "fused", "hadamard"),
    [
        ("deepseek-v3.2", {}, {}, True, True),
        ("glm-5", {}, {}, True, False),
        ("deepseek-v3.2", {"INDEXFUSE_HADAMARD": "0"}, {}, True, False),
        ("deepseek-v3.2", {}, {"enable_lora": True}, False, True),
        ("deepseek-v3.2", {}, {"cpu_offload_gb": 1}, False, True),
        ("glm-5", {}, {"enable_lora": True}, True, False),
        ("glm-5", {"DISABLE_DSA_INDEXER_FUSION": "1"}, {}, False, False),
        ("glm-5", {"SGLANG_DISABLE_DSA_INDEXER_FUSION": "1"}, {}, False, True),
        ("glm-5", {}, {"enable_lora": True, "lora_target_modules": ["indexer.wk"]}, False, False),
        ("glm-5", {}, {"enable_lora": True, "lora_target_modules": ["o_proj"]}, True, False),
    ],
)
def test_path_and_basis(start, monkeypatch, caplog, model, variables, arguments, fused, hadamard):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.INFO, "indexfuse"):
        indexer = build_indexer(start(model, **arguments))
    assert (indexer.use_dsa_indexer_fusion, indexer.apply_hadamard) == (fused, hadamard)
    assert (
        sum(
            ": dsa-indexer applied" in r.message and " in sglang " in r.message
            for r in caplog.records
            if r.name == "indexfuse"
        )
        == 1
    )
    startup_of("sglang").patcher.undo()
    assert is_stock()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dsa_topk_backend": "flashinfer"}, "--dsa-topk-backend flashinfer keeps the engine's top-k"),
        ({"speculative_algorithm": "EAGLE", "speculative_dsa_topk_backend": "torch"}, "backend torch keeps"),
        ({"config": {"index_init_tokens": 4}}, "index_init_tokens"),
    ],
)
def test_what_is_not_handled_runs_stock_or_stops_a_strict_start(start, monkeypatch, options, cause):
    start(**options)
    assert (outcome().state, cause in outcome().detail, is_stock()) == (State.FAILED, True, True)
    monkeypatch.setenv("INDEXFUSE_STRICT", "1")
    with pytest.raises(StartupError, match=cause):
        start(**options)


@pytest.mark.parametrize(
    ("arguments", "variables", "detail"),
    [
        ({"enable_hisparse": True}, {}, "selection alone: --enable-hisparse"),
        ({"enable_fp4_indexer": True}, {}, "selection alone: --enable-fp4-indexer"),
        (
            {"dsa_paged_mqa_logits_backend": "deepgemm"},
            {},
            "selection alone: --dsa-paged-mqa-logits-backend deepgemm",
        ),
        ({}, {"SGLANG_DSA_INDEXER_BF16_LOGITS": "1"}, "selection alone: SGLANG_DSA_INDEXER_BF16_LOGITS"),
        ({}, {"SGLANG_TOPK_V2_MODE": "0"}, "fused, plain basis, no effect: SGLANG_TOPK_V2_MODE"),
        ({"forward_hooks": [{}]}, {}, "the engine's front: forward hooks, plain basis"),
    ],
)
def test_an_operators_choice_holds_or_is_named(start, monkeypatch, arguments, variables, detail):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    start("glm-5", **arguments)
    assert (outcome().state, outcome().detail) == (State.APPLIED, detail)


@pytest.mark.parametrize("arguments", [{}, {"enable_lora": True}])
@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5"])
def test_parameters_keep_stocks_names_and_can_be_saved(start, tmp_path, model, arguments):
    runner = start(model, **arguments)
    ours = build_indexer(runner)
    startup_of("sglang").patcher.undo()
    saved = ShardedStateLoader._filter_subtensors(ours.state_dict())
    save_file(saved, tmp_path / "shard")
    assert saved.keys() == build_indexer(runner).state_dict().keys()
    exporter = WeightExporter(tp_rank=0, tp_size=1, gpu_id=0, get_model_path=str, get_model=lambda: ours)
    assert exporter._weight_export_unsupported_reason() is None


def stored_keys(server):
    batch, positions = server.batch(ForwardMode.DECODE, [range(3, 4), range(5, 6)])
    torch.manual_seed(1)
    x, q_lora = (torch.randn(2, size, dtype=torch.bfloat16) for size in (256, 128))
    with forward_context(ForwardContext(attn_backend=server.backend)), counting() as counted:
        server.indexer._fused_q_prepare_and_store(x, q_lora, positions, batch, 0, None)
    assert counted.prepare_launches == 1
    cache = server.backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0)
    return reference.cache_views(cache)[0].flatten(0, 1)[batch.out_cache_loc], counted.project_launches


def test_a_direct_update_takes_effect_in_place_or_in_new_memory(start, tmp_path):
    server = Server(start(), tmp_path, "paged")
    server.indexer.wk.cpu_linear = torch.nn.functional.linear
    weight, (before, launches) = server.indexer.wk.weight, stored_keys(server)
    original = weight.data.clone()
    weight.data.neg_()
    assert (launches, (stored_keys(server)[0] == before).float().mean() < 0.2) == (1, True)
    weight.data = original
    assert (stored_keys(server)[0] == before).float().mean() > 0.8


def test_fp8_codes_sent_without_their_scale_apply_with_the_scale_in_force(start, tmp_path, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.quantization.fp8.dispatch_w8a8_block_fp8_linear", lambda **_: None)
    quantized = functools.partial(build_indexer, quant_config=Fp8Config(True, weight_block_size=[128, 128]))
    monkeypatch.setattr("tests.patches.sglang.support.build_indexer", quantized)
    server = Server(start(fp8=True), tmp_path, "paged")
    (before, launches), name = stored_keys(server), "model.layers.0.self_attn.indexer.wk.weight"
    codes = indexer_tensors(tmp_path)[0][name]
    load_fused(server.indexer, {name: codes.flip(0)})
    assert (launches, (stored_keys(server)[0] == before).float().mean() < 0.2) == (1, True)
    load_fused(server.indexer, {name: codes})
    assert torch.equal(stored_keys(server)[0], before)


def test_a_draft_model_gets_its_own_mode_or_stock(start, monkeypatch, caplog):
    runner = start("glm-5")
    draft = copy.deepcopy(runner.model_config.hf_text_config)
    draft.indexer_rope_interleave = False
    assert [build_indexer(runner, config).apply_hadamard for config in (None, draft)] == [False, True]
    draft.index_k_norm_type = "rms"
    assert not build_indexer(runner, draft).use_dsa_indexer_fusion
    assert "the draft model's indexer cannot be replaced" in caplog.text
    monkeypatch.setenv("INDEXFUSE_STRICT", "1")
    with pytest.raises(Unsupported, match="index_k_norm_type"):
        build_indexer(start("glm-5"), draft)


def test_storage_cannot_be_attached_later_to_pages_of_another_basis(start, monkeypatch):
    from sglang.srt.managers.scheduler import Scheduler

    def answer():
        start()
        return Scheduler.attach_hicache_storage_wrapped(SimpleNamespace(enable_hierarchical_cache=False), None)

    assert "not enabled" in answer().message
    monkeypatch.setenv("INDEXFUSE_HADAMARD", "0")
    assert (answer().success, "INDEXFUSE_HADAMARD" in answer().message) == (False, True)


def test_overlap_and_pipelines_keep_their_multiprocessors(start, tmp_path, monkeypatch):
    server = Server(start("glm-5"), tmp_path, "paged")
    monkeypatch.setattr("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True)
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(get_num_sms=lambda: 112))
    server.indexer.logits_with_pp_recv, counts = True, []
    monkeypatch.setattr(
        LayerIndexer, "select", lambda self, step, *_, **__: counts.append(step.multiprocessors)
    )
    batch, _ = server.batch(ForwardMode.DECODE, [range(1), range(1)])
    with forward_context(ForwardContext(attn_backend=server.backend)):
        server.indexer._get_topk_paged(
            batch, 0, None, torch.ones(2, 1, 1), server.backend.get_indexer_metadata(0, batch)
        )
    assert counts == [111]


def test_a_changed_signature_leaves_stock_whole(start, monkeypatch):
    monkeypatch.setattr(dsa_indexer.Indexer, "_get_topk_paged", lambda self, batch: None)
    changed = dict(vars(dsa_indexer.Indexer))
    start()
    assert "_get_topk_paged has no parameter" in outcome().detail
    assert dict(vars(dsa_indexer.Indexer)) == changed


def test_another_basis_is_refused_when_pages_are_shared(start, monkeypatch):
    monkeypatch.setenv("INDEXFUSE_HADAMARD", "0")
    with pytest.raises(SettingsError, match="--disaggregation-mode"):
        start(disaggregation_mode="prefill")


@pytest.mark.parametrize("order", [1, -1])
def test_block_fp8_wk_loads_through_the_engine(start, tmp_path, order):
    indexer = build_indexer(start("glm-5", fp8=True))
    tensors = {name: tensor for name, tensor in sorted(indexer_tensors(tmp_path)[0].items()) if ".wk." in name}
    load_fused(indexer, dict(list(tensors.items())[::order]))
    expected = dequantize_blocks(*tensors.values()).to(torch.bfloat16)
    torch.testing.assert_close(indexer.wk_weights_proj.weight[:128], expected)
    with pytest.raises(CheckpointError, match="weight_scale_inv"):
        load_fused(indexer, {max(tensors): torch.ones(128, 1)})


@pytest.mark.parametrize(
    ("model", "method"), [("deepseek-v3.2", "paged"), ("glm-5", "ragged"), ("glm-5", None)]
)
def test_the_real_indexer_selects_through_our_kernels(start, tmp_path, model, method):
    server = Server(start(model), tmp_path, method)
    folder = RunFolder(tmp_path)
    folder.set_stage(Stage("test", str(tmp_path)))
    inspector = Inspector(folder)
    server.step(inspector, ForwardMode.EXTEND, [range(TOP_K - 2), range(3)])
    server.step(inspector, ForwardMode.EXTEND, [range(TOP_K - 2, TOP_K + 6), range(3, 5)], padding=2)
    server.step(inspector, ForwardMode.DECODE, [range(TOP_K + 6, TOP_K + 7), range(5, 6)])
    server.step(inspector, ForwardMode.TARGET_VERIFY, [range(TOP_K + 7, TOP_K + 10), range(6, 9)])
    folder.finish(Answers("", "none", 0, 0, 0, False))

    steps = folder.read().steps
    assert [(step.kind, step.counters["select_launches"]) for step in steps] == [
        ("prefill", 1), ("prefill", 1), ("decode", 1), ("drafts", 1),
    ]  # fmt: skip
    layers = [step.layers[0] for step in steps]
    assert [len(layer.rows) for layer in layers] == [0, 6, 1, 3]
    assert not any(layer.malformed_rows or layer.unordered_rows or layer.replay_difference for layer in layers)
    assert max(row.shortfall for layer in layers for row in layer.rows) < 1e-5
    assert max(row.score_error for layer in layers for row in layer.rows) < checks.MAX_SCORE_ERROR


def test_a_wrong_rope_layout_in_the_real_indexer_shows_in_the_scores(start, tmp_path):
    runner = start()
    runner.model_config.hf_text_config.indexer_rope_interleave = True
    folder = RunFolder(tmp_path)
    folder.set_stage(Stage("test", str(tmp_path)))
    Server(runner, tmp_path, "paged").step(Inspector(folder), ForwardMode.EXTEND, [range(TOP_K + 6), range(3)])
    folder.finish(Answers("", "none", 0, 0, 0, False))
    rows = folder.read().steps[0].layers[0].rows
    assert min(row.score_error for row in rows) > checks.MAX_SCORE_ERROR


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_mode_keeps_one_gemm_for_every_batch_size(start, tmp_path, monkeypatch, deterministic):
    small_step_gemm = MagicMock(wraps=Projector.__call__)
    monkeypatch.setattr(Projector, "__call__", lambda *arguments: small_step_gemm(*arguments))
    server = Server(start(enable_deterministic_inference=deterministic), tmp_path, "paged")
    folder = RunFolder(tmp_path)
    folder.set_stage(Stage("test", str(tmp_path)))
    with counting() as counted:
        server.step(Inspector(folder), ForwardMode.DECODE, [range(1), range(1)])
    assert counted.project_launches == (2 if deterministic else 1) * counted.prepare_launches > 0
    assert small_step_gemm.called != deterministic


@pytest.mark.slow
def test_warm_up_runs_every_kernel_and_leaves_the_cache_alone(start, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelRunner, "init_cuda_graphs", lambda self: "captured")
    server = Server(start(speculative_num_draft_tokens=3), tmp_path, "paged")
    server.runner.model = server.indexer
    with counting() as counted:
        assert server.runner.init_cuda_graphs() == "captured"
    assert min(counted.prepare_launches, counted.score_launches, counted.select_launches) >= 2
    cache = server.backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0)
    assert not reference.cache_views(cache)[1].any()


@pytest.mark.parametrize("method", ["paged", "ragged", None])
def test_selection_alone_gives_the_engines_scores_in_each_form(start, tmp_path, monkeypatch, method):
    server = Server(start(), tmp_path, method)
    monkeypatch.setenv("INDEXFUSE_SELECTION_ONLY", "1")
    start()
    assert (outcome().detail.startswith("selection alone"), is_stock()) == (True, True)
    for mode, spans in [
        (ForwardMode.EXTEND, [range(70, 73), range(2)]),
        # As a half-batch can be: as many rows as requests, all of them the first one's.
        (ForwardMode.EXTEND, [range(70, 72), range(0)]),
        (ForwardMode.DECODE, [range(80, 81), range(2, 3)]),
    ]:
        batch, positions = server.batch(mode, spans)
        scores, starts = (
            torch.randn(len(positions), 90),
            (positions % 3).int() if mode == ForwardMode.EXTEND else None,
        )
        indices = server.backend.get_indexer_metadata(0, batch).topk_transform(scores, TOP_K, ks=starts)
        picked = dsa_probe._as_positions(probe.Batch(server.runner, batch), server.indexer, indices)
        assert torch.equal(
            picked, select_reference.select_topk(scores, positions + 1, TOP_K, starts=starts).long()
        )


def test_rocm_gets_the_selection_alone_without_its_shortcuts(start, monkeypatch):
    from sglang.srt.layers.attention.dsa import dsa_indexer_hip

    start()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    start(page_size=1)
    assert ("a page size other than 64" in outcome().detail, is_stock()) == (True, True)
    start(page_size=64)
    assert outcome().detail == "selection alone: not a Hopper GPU"
    fused_decode = dsa_indexer.Indexer._gfx950_fused_decode
    assert fused_decode(**dict.fromkeys(inspect.signature(fused_decode).parameters)) is None
    assert dsa_indexer_hip.filter_topk_usable(*[None] * 5) is False


def test_the_self_check_passes_with_the_engines_writer():
    spec = IndexerSpec.from_config(SMALL)
    with counting() as counted:
        self_check.check_scoring(
            LayerIndexer(spec, Mode(target=TARGET)), write_keys, torch.device("cpu"), keys=128
        )
    assert counted.score_launches == 2
