"""Show on a GPU that `capture-bounds` keeps a host branch from freezing on the dummy batch's side.

    python -m scripts.frozen_shortcut V4_MODEL_FOLDER [--engine JSON]

DeepSeek-V4 skips scoring when every candidate fits in the top k. This takes the capture guard off that
shortcut, in a temporary copy of vLLM, and replays a graph on a context that is too long for it. Two
engines run at once, both with the stock indexer. A folder without weights gets random ones.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

GUARDED_FILE = "models/deepseek_v4/attention.py"
GUARD = "and not torch.cuda.is_current_stream_capturing()"
SHORTCUT = "indexer_metadata.max_seq_len // self.compress_ratio <= self.topk_tokens"
CONTEXT = 3268
# The last step fills its graph exactly, so that both forms of it run GEMMs of the same shape.
GRAPH_TOKENS = 256
# In a deep model, stock top-k's order changes later layers' scores a little between runs.
LEAST_OVERLAP = 0.99
LOCAL_ENGINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def copy_vllm_without_guard(folder):
    """Every other file of the copy is a link to the installed one."""
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    copy = folder / "vllm"
    shutil.copytree(installed, copy, copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__"))
    before, shortcut, after = (installed / GUARDED_FILE).read_text().partition(SHORTCUT)
    if not after.lstrip().startswith(GUARD):
        sys.exit(f"{installed / GUARDED_FILE} does not have the guarded shortcut.")
    (copy / GUARDED_FILE).unlink()
    (copy / GUARDED_FILE).write_text(before + shortcut + after.lstrip().removeprefix(GUARD))


def random_weights_format():
    """vLLM's dummy weights are so small that scores would tie."""
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    class RandomWeights(DummyModelLoader):
        def load_weights(self, model, model_config):
            for name, weight in model.named_parameters():
                if weight.ndim < 2:
                    is_additive = name.endswith(("base", "bias", "sink"))
                    weight.data.fill_(0 if is_additive else 1)
                else:
                    fan_in = 1 if "embed_tokens" in name else weight.shape[-1]
                    weight.data.normal_(std=fan_in**-0.5)

    register_model_loader("random_weights")(RandomWeights)
    return "random_weights"


def engine_arguments(model, extra):
    return {
        "model": str(model),
        "load_format": "auto" if any(model.glob("*.safetensors")) else random_weights_format(),
        "skip_tokenizer_init": True,
        "max_model_len": 5120,
        "max_num_seqs": 4,
        "max_num_batched_tokens": CONTEXT - GRAPH_TOKENS,
        "enable_prefix_caching": False,
        "kv_cache_dtype": "fp8",
        "compilation_config": {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [GRAPH_TOKENS]},
        "seed": 0,
    } | extra


def record_last_step(model, extra):
    """The last step's selection, once replayed from its graph and once eager."""
    import torch
    import vllm

    if not hasattr(torch.accelerator, "empty_host_cache"):
        # vLLM calls it at exit. Older torch has only the private name.
        torch.accelerator.empty_host_cache = torch._C._host_emptyCache
    llm = vllm.LLM(**engine_arguments(model, extra))
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    (selection,) = llm.apply_model(lambda loaded: loaded.model.topk_indices_buffer)
    graphs = runner.cudagraph_manager
    tokens = torch.randint(2, runner.vocab_size, (CONTEXT,), generator=torch.Generator().manual_seed(0))
    one_token = vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False)

    def prefill(*, use_graphs):
        with (
            patch.object(graphs, "_graphs_captured", use_graphs),
            patch.object(graphs, "run_pw_graph", wraps=graphs.run_pw_graph) as replay,
        ):
            llm.generate([{"prompt_token_ids": tokens.tolist()}], one_token, use_tqdm=False)
        torch.cuda.synchronize()
        return {"replays": replay.call_count, "rows": selection[:GRAPH_TOKENS].tolist()}

    return {"vllm": vllm.__file__, "graph": prefill(use_graphs=True), "eager": prefill(use_graphs=False)}


def judge(record, *, hooked):
    """Whether this engine did what is expected of it, and the figures behind that."""
    graph, eager = ([set(row) for row in record[step]["rows"]] for step in ("graph", "eager"))
    first_k = set(range(len(record["eager"]["rows"][0])))
    frozen = sum(row == first_k for row in graph)
    shared = [len(ours & true) for ours, true in zip(graph, eager, strict=True)]
    replayed = (record["graph"]["replays"], record["eager"]["replays"]) == (1, 0)
    eager_scored = all(len(row) == len(first_k) and min(row) >= 0 and row != first_k for row in eager)
    expected = frozen == 0 and min(shared) >= LEAST_OVERLAP * len(first_k) if hooked else frozen == len(graph)
    figures = (
        f"of {len(graph)} rows, {frozen} are 0..{len(first_k) - 1} and {shared.count(len(first_k))} are the "
        f"eager step's set; the worst shares {min(shared)} of {len(first_k)} with it; "
        f"replayed: {replayed}; eager step scored: {eager_scored}"
    )
    return replayed and eager_scored and expected, figures


def start_engine(folder, record, *, hooked):
    from indexfuse.patches.vllm import PATCHES

    variables = {name: value for name, value in os.environ.items() if not name.startswith("INDEXFUSE_")}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    if hooked:
        others = ",".join(each.name for each in PATCHES if each.name != "capture-bounds")
        variables |= {"INDEXFUSE_ENABLE": "1", "INDEXFUSE_STRICT": "1", "INDEXFUSE_SKIP": others}
    command = [sys.executable, __file__, *sys.argv[1:], "--record", str(record)]
    return subprocess.Popen(command, env=variables | LOCAL_ENGINE)


def compare_engines(folder):
    copy_vllm_without_guard(folder)
    records = {hooked: folder / f"hooked-{hooked}.json" for hooked in (False, True)}
    engines = {hooked: start_engine(folder, record, hooked=hooked) for hooked, record in records.items()}
    results = []
    for hooked, engine in engines.items():
        status = engine.wait()
        if records[hooked].exists():
            record = json.loads(records[hooked].read_text())
            passed, figures = judge(record, hooked=hooked)
            if not Path(record["vllm"]).is_relative_to(folder):
                passed, figures = False, f"the engine ran {record['vllm']}, not the copy"
        else:
            passed, figures = False, f"the engine exited with {status}"
        results.append(passed)
        print(
            f"{'PASS' if passed else 'FAIL'} {'with' if hooked else 'without'} the hook: {figures}", flush=True
        )
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a DeepSeek-V4 config.json")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (arguments.model / "config.json").is_file():
        parser.error(f"{arguments.model} has no config.json")
    if arguments.record:
        arguments.record.write_text(json.dumps(record_last_step(arguments.model, arguments.engine)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return 0 if compare_engines(Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
