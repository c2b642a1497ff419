"""Soak a real server: `vllm serve --indexfuse` or `sglang serve --indexfuse`, over HTTP.

    python -m scripts.soak ENGINE [--stock] [--requests N] [--engine-arg KEY=VALUE ...] [--log FILE]

The server runs verify's small random model on loopback, with prefix caching and MTP speculation.
A JSON summary goes to stdout. The exit status is 0 if every check passes, 1 if one fails, and 2 if
the server did not last.
"""

import argparse
import http.client
import importlib.metadata
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

from indexfuse import patches
from indexfuse.patches.common.fault_log import MEANINGS
from indexfuse.patches.common.harness import driver as harness
from indexfuse.patches.common.metrics import METRICS_PATCH
from indexfuse.tools.cli import add_engine_arguments
from indexfuse.tools.models import small as models
from indexfuse.tools.processes import log_tail, process_group
from scripts import soak_probe
from scripts.soak_servers import SERVERS, Request, ServerError

DRAFTS = 3
CLIENTS = 16
ROUNDS = 5
LONGEST_PROMPT = 32768
# Lets an overlapped scheduler finish the step that it began before the last reply.
SETTLE_SECONDS = 0.2
# From the end of the first round, which has met every kind of step. torch's cache may still fragment a little.
MAX_ALLOCATED_GROWTH = 8 << 20
MAX_RESERVED_RATIO = 1.1
# Requests whose answers outgrow the KV cache together, and the patience of clients that hang up.
CROWDING_PROMPT, CROWDING_ANSWER = 3800, 800
HANG_UP_SECONDS, ABANDONED_ANSWER = (0.01, 0.1, 0.5), 2000
IDLE_SECONDS = 45
# Stock is expected to fail these.
ONLY_OURS = ("applied", "kernels_ran", "repeatable", "reload", "rows_split")
LAUNCH_COUNTERS = ("prepare_launches", "score_launches", "select_launches")


class Traffic:
    def __init__(self, config):
        self._rng = random.Random(0)
        self._vocabulary, self._top_k = range(2, config["vocab_size"]), config["index_topk"]
        self._prefixes = [self._tokens(length) for length in (200, self._top_k - 30, 5000)]
        self.repeated = Request(self._tokens(harness.CHUNK_TOKENS), 12)

    def _tokens(self, length):
        return self._rng.choices(self._vocabulary, k=length)

    def _request(self):
        rng = self._rng
        (kind,) = rng.choices(["tiny", "short", "top-k", "long", "shared"], [15, 57, 10, 3, 15])
        length = {
            "tiny": rng.randint(1, 3),
            "short": round(2 ** rng.uniform(2, 9.5)),
            # Those just below cross top-k as they decode.
            "top-k": self._top_k + rng.randint(-6, 6),
            "long": rng.randint(2500, 9000),
            "shared": rng.randint(0, 70),
        }[kind]
        prefix = rng.choice(self._prefixes) if kind == "shared" else []
        return Request(prefix + self._tokens(length), rng.choice([1, 2, 3, 4, 6, 12]))

    def round(self, count):
        """Even a small round has the extremes. Over several, they push cached prefixes out of the pool."""
        extremes = [Request(self._tokens(length), 6) for length in (1, 2, 3, LONGEST_PROMPT)]
        requests = (extremes + [self._request() for _ in range(count - len(extremes))])[:count]
        self._rng.shuffle(requests)
        return requests

    def crowd(self):
        return [Request(self._tokens(CROWDING_PROMPT), CROWDING_ANSWER) for _ in range(CLIENTS)]

    def abandoned(self):
        """With how long each client waits: some hang up in the queue, some in prefill, some in decode."""
        sizes = [(LONGEST_PROMPT, 6), (50, ABANDONED_ANSWER)]
        return [
            (Request(self._tokens(size), new), seconds) for size, new in sizes for seconds in HANG_UP_SECONDS
        ]


def is_whole(request, reply):
    # SGLang sends NaN as null, and vLLM sends -inf as -9999.
    finite = all(logprob is not None and -9999 < logprob < math.inf for logprob in reply.logprobs)
    return finite and len(reply.tokens) == len(reply.logprobs) == request.new_tokens


def becomes_idle(server):
    deadline = time.monotonic() + IDLE_SECONDS
    while server.running() and time.monotonic() < deadline:
        time.sleep(SETTLE_SECONDS)
    return not server.running()


def negate_key_weights(model):
    """Only the indexers change, so a reload that misses them leaves the answers as they were."""
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    negated = {name: -tensor for name, tensor in tensors.items() if name.endswith("indexer.wk.weight")}
    safetensors.torch.save_file(tensors | negated, model / "model.safetensors", metadata={"format": "pt"})


def late_segments(readings):
    return [each for reading in readings[2:-1] for each in reading["new_segments"]]


def worker_checks(readings):
    """For one rank. Its readings follow warm-up, each round, and the reload."""
    warm, settled, *_, before_reload, last = readings
    counted = {name: total - warm["counters"][name] for name, total in last["counters"].items()}
    # Stock's FlashAttention takes blocks of several GiB, in sizes that follow the traffic.
    engines = [each["mib"] << 20 for each in late_segments(readings) if not each["ours"]]
    return {
        "applied": last["report"]["mode"] is not None,
        "no_warning": last["warnings"] == warm["warnings"],
        "kernels_ran": all(counted[name] > 0 for name in LAUNCH_COUNTERS),
        "no_fault": not any(counted[name] for name in MEANINGS),
        "no_late_compile": last["variants"] == warm["variants"],
        "flat_allocated": last["allocated"] <= settled["allocated"] + MAX_ALLOCATED_GROWTH,
        # A reload stages weights through the pool.
        "flat_reserved": before_reload["reserved"] - sum(engines) <= settled["reserved"] * MAX_RESERVED_RATIO,
    }


def soak(server, traffic, count, pool, probe, model, *, splits_rows):
    """The checks, and the figures behind them."""
    readings, repeats, exchanges, went_idle = [soak_probe.read_workers(probe)], [], [], []

    def repeat_alone():
        # The engine holds on to its last step's tensors, so every reading follows the same request.
        time.sleep(SETTLE_SECONDS)
        repeats.append(server.generate(traffic.repeated._replace(salt=uuid.uuid4().hex)))
        time.sleep(SETTLE_SECONDS)

    repeat_alone()
    started = time.monotonic()
    for index in range(ROUNDS):
        # The first round must meet every kind of step.
        requests = traffic.round(len(range(index, count, ROUNDS))) + (traffic.crowd() if index == 0 else [])
        replies = pool.map(server.generate, requests)
        for request, seconds in traffic.abandoned():
            server.abandon(request, seconds)
        exchanges += zip(requests, replies, strict=True)
        went_idle.append(becomes_idle(server))
        repeat_alone()
        readings.append(soak_probe.read_workers(probe))
        print(
            f"{len(exchanges)} requests in {time.monotonic() - started:.0f} s: {readings[-1]}", file=sys.stderr
        )
    for _ in range(2):
        negate_key_weights(model)
        server.reload_weights(model)
        repeat_alone()
    readings.append(soak_probe.read_workers(probe))

    broken = [(request, reply) for request, reply in exchanges if not is_whole(request, reply)]
    for request, reply in broken[:5]:
        print(f"Asked for {request.new_tokens} after {len(request.prompt)} tokens: {reply}", file=sys.stderr)
    ranks = [*zip(*readings, strict=True)]
    first = ranks[0]
    figures = {
        "ranks": len(ranks),
        "requests": len(exchanges),
        "answered": len(exchanges) - len(broken),
        "preemptions": server.preemptions(),
        "seconds": round(time.monotonic() - started, 1),
        "prompt_tokens": sum(len(request.prompt) for request, _ in exchanges),
        "cached_tokens": sum(reply.cached_tokens for _, reply in exchanges),
        "verified_drafts": server.verified_drafts(),
        "identical_reruns": sum(reply == repeats[0] for reply in repeats[1:-2]),
        "counters": {name: total - first[0]["counters"][name] for name, total in first[-1]["counters"].items()},
        "allocated_mib": [reading["allocated"] >> 20 for reading in first[:-1]],
        "reserved_mib": [reading["reserved"] >> 20 for reading in first[:-1]],
        "late_segments": [each for rank in ranks for each in late_segments(rank)],
        "self_check_seconds": {
            run: round(seconds, 3) for run, seconds in first[-1]["self_check_seconds"].items()
        },
    }
    of_ranks = [*map(worker_checks, ranks)]
    checks = {
        **{name: all(each[name] for each in of_ranks) for name in of_ranks[0]},
        "answered": not broken,
        "aborts": server.has_aborted() and all(went_idle),
        "preemption": figures["preemptions"] > 0,
        "prefix_cache": figures["cached_tokens"] > 0,
        "speculation": figures["verified_drafts"] > 0,
        "repeatable": figures["identical_reruns"] == ROUNDS and is_whole(traffic.repeated, repeats[0]),
        "reload": repeats[-3] == repeats[-1] != repeats[-2],
        "metrics": server.metric("indexfuse_info") == len(ranks) and server.metric("indexfuse_steps_total") > 0,
    }
    if splits_rows:
        checks["rows_split"] = server.metric("indexfuse_steps_total", 'rows="split"') > 0
    return checks, figures


def run(options, config, folder, log):
    server, model, probe = SERVERS[options.engine](), folder / "model", folder / "probe"
    models.write_model(model, config, options.engine, predictable=True)
    command = server.command(harness.Launch(model, DRAFTS, dict(options.engine_arg), max_requests=CLIENTS))
    variables = os.environ | harness.LOOPBACK | soak_probe.install(probe) | {"INDEXFUSE_STRICT": "1"}
    # On a slow link the ranks would never split a step, and their exchanges would meet no abort.
    variables |= server.variables | {"INDEXFUSE_SHARD_ROWS": "always"}
    if options.stock:
        # The plugin stays on for the probe's sake, and for the metrics.
        names = [patch.name for patch in patches.indexfuse_patches(options.engine)]
        variables["INDEXFUSE_SKIP"] = ",".join(name for name in names if name != METRICS_PATCH)
    # The flag alone must turn the plugin on.
    variables.pop("INDEXFUSE_ENABLE", None)
    started = time.monotonic()
    # In this order the server stops first, which frees any client that still waits for it.
    with ThreadPoolExecutor(CLIENTS) as pool, process_group(command, variables, log) as process:
        server.wait_until_ready(process)
        print(f"The server was ready after {time.monotonic() - started:.0f} s", file=sys.stderr)
        checks, figures = soak(
            server, Traffic(config), options.requests, pool, probe, model,
            splits_rows="tp" in harness.parallelism(dict(options.engine_arg)),
        )  # fmt: skip
    return {
        "engine": options.engine,
        "version": importlib.metadata.version(options.engine),
        "gpu": torch.cuda.get_device_name(),
        "model": options.model,
        "engine_arguments": dict(options.engine_arg),
        "stock": options.stock,
        "checks": {
            name: passed for name, passed in checks.items() if not (options.stock and name in ONLY_OURS)
        },
        **figures,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=SERVERS)
    parser.add_argument("--stock", action="store_true", help="leaves the patches out, for comparison")
    parser.add_argument("--requests", type=int, default=1500)
    parser.add_argument("--model", choices=["deepseek-v3.2", "glm-5", "glm-5.2"], default="deepseek-v3.2")
    add_engine_arguments(
        parser, "a server flag and its value, as JSON or text; true adds a bare flag, false drops one"
    )
    parser.add_argument("--log", type=Path, help="keeps the server's log")
    options = parser.parse_args()
    if options.requests < ROUNDS:
        parser.error(f"--requests must be at least {ROUNDS}")
    if not torch.cuda.is_available():
        parser.error("the servers need a GPU")
    # By default this signal would skip the clean-up, and leave the server on the GPU.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    # With no token to end on, every answer has the length that was asked for.
    config = models.small_config(models.find_config(options.model), draft_layer=True) | {"eos_token_id": None}
    with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
        log = options.log or Path(folder, "server.log")
        log.write_text("")
        try:
            summary = run(options, config, Path(folder), log)
        except (ServerError, OSError, http.client.HTTPException) as error:
            print(f"{log_tail(log)}\n\nThe soak stopped, and the log ends above: {error!r}", file=sys.stderr)
            return 2
    print(json.dumps(summary))
    return 0 if all(summary["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
