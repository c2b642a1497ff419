"""Random layers for a case. There are enough of them that none stays in the L2 cache."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F

from indexfuse.indexer.families.dsa_layer import DSALayer, Weights
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.spec import IndexerSpec
from indexfuse.kernels.common.launch import target_of
from indexfuse.kernels.common.layout import HEAD_DIM, PAGE_BYTES, PAGE_SIZE, pages_for
from indexfuse.kernels.common.rows import slots_at
from indexfuse.kernels.front import reference
from indexfuse.kernels.front.project import Matrix
from indexfuse.patches.common.choice import HOPPER, Gpu, choose_mode
from indexfuse.patches.common.harness.baseline import Indexer, Layer, Scorer
from indexfuse.settings import Settings
from indexfuse.tools.bench.cases import Case
from indexfuse.tools.models.small import quantize_blocks

DEVICE = torch.device("cuda")
ROTATED_LAYERS = 16
ROTATED_BYTES = 512 << 20


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE)


def mode_of(spec: IndexerSpec, baseline: Scorer) -> Mode:
    """What a default server on Hopper gets. On other GPUs too, it is the whole indexer that is timed."""
    return choose_mode(spec, Gpu(HOPPER, target_of(DEVICE)), baseline.setup(spec), Settings())


def moved_bytes(spec: IndexerSpec, case: Case) -> int:
    weights = spec.heads * HEAD_DIM * spec.q_lora_rank * (1 if case.fp8 else 2)
    return weights + (HEAD_DIM + spec.heads) * spec.hidden_size * 2


def rotated_count(case: Case, bytes_each: int) -> int:
    heavy = case.is_prefill and case.rows * case.keys > 2**26
    return 1 if heavy else max(1, min(ROTATED_LAYERS, ROTATED_BYTES // bytes_each))


def shuffled_table(requests: int, pages: int) -> torch.Tensor:
    return torch.randperm(requests * pages, device=DEVICE, dtype=torch.int32).view(requests, pages)


def make_layers(spec: IndexerSpec, case: Case, baseline: Indexer) -> list[Layer]:
    torch.manual_seed(0)
    activations = case.rows * (spec.hidden_size + spec.heads * HEAD_DIM) * 2
    each = moved_bytes(spec, case) + activations + case.requests * pages_for(case.keys) * PAGE_BYTES
    cos_sin = spec.cos_sin(DEVICE)
    return [_layer(spec, case, baseline, cos_sin) for _ in range(rotated_count(case, each))]


def _layer(spec: IndexerSpec, case: Case, baseline: Indexer, cos_sin: torch.Tensor) -> Layer:
    weight = randn(spec.heads * HEAD_DIM, spec.q_lora_rank) * spec.q_lora_rank**-0.5
    queries = Matrix(*quantize_blocks(weight)) if case.fp8 else Matrix(weight.bfloat16())
    hidden = randn(case.rows, spec.hidden_size)
    key_gates = randn(HEAD_DIM + spec.heads, spec.hidden_size) * spec.hidden_size**-0.5
    if case.scores != "normal":
        # Positive gates keep the order that the keys' scales set.
        hidden, key_gates[HEAD_DIM:] = hidden.abs(), key_gates[HEAD_DIM:].abs()

    pages = pages_for(case.keys)
    table = shuffled_table(case.requests, pages)
    requests = torch.arange(case.rows, device=DEVICE) // case.rows_per_request
    positions = torch.arange(case.keys - case.rows_per_request, case.keys, device=DEVICE).repeat(case.requests)
    norm = (1 + 0.1 * randn(HEAD_DIM), 0.1 * randn(HEAD_DIM))
    wq_b = (
        baseline.block_fp8_linear(queries) if case.fp8 else functools.partial(F.linear, weight=queries.weight)
    )
    weights, mode = Weights(key_gates.bfloat16(), wq_b, queries, *norm, cos_sin), mode_of(spec, baseline)
    return Layer(
        indexer=DSALayer(
            replace(spec, encoding=mode.encoding(spec.encoding)),
            mode,
            lambda: weights,
            side_stream=baseline.side_stream,
        ),
        hidden=hidden.bfloat16(),
        latent=F.rms_norm(randn(case.rows, spec.q_lora_rank), (spec.q_lora_rank,)).bfloat16(),
        # Some cases are longer than the model's RoPE table.
        positions=positions % len(cos_sin),
        slots=slots_at(table, requests, positions),
        cache=paged_keys(case, table),
        block_table=F.pad(table, (0, max(pages_for(case.capacity) - pages, 0))),
        lengths=(positions + 1).int(),
        keys=case.keys,
        top_k=spec.top_k,
        is_prefill=case.is_prefill,
    )


def _keys_of(pattern: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales. Where all keys are alike, the scales alone set the order of the scores."""
    keys, positions = randn(count, HEAD_DIM), torch.arange(count, device=DEVICE)
    if pattern in ("crowded", "rising"):
        keys = keys[:1].expand_as(keys)
    elif pattern == "repeated":
        keys = keys[positions % 4096]
    elif pattern == "smooth":
        keys = F.interpolate(keys[None, : count // 512].mT, count, mode="linear")[0].T + keys * 0.05
    codes, scales = reference.quantize(keys, False)
    factors = {
        "crowded": 1 + randn(count) / 80,
        "rising": 1 + positions / count,
        "sink": 1 + 4 * (positions < 64),
        "99% zeros": randn(count) > 2.33,
    }
    return codes.view(torch.uint8), scales * factors.get(pattern, 1)


def paged_keys(case: Case, table: torch.Tensor) -> torch.Tensor:
    cache = torch.empty(table.numel(), PAGE_BYTES, dtype=torch.uint8, device=DEVICE)
    codes, scales = reference.cache_views(cache)
    for pages in table.long():
        keys = _keys_of(case.scores, len(pages) * PAGE_SIZE)
        codes[pages], scales[pages] = (each.unflatten(0, (-1, PAGE_SIZE)) for each in keys)
    return cache


def scores_of(case: Case) -> torch.Tensor:
    """Ties, which ReLU makes, and patterns that a sample can misjudge."""
    noise = randn(case.rows, case.keys)
    if case.scores == "smooth":
        waves = F.interpolate(noise[None, :, : case.keys // 512], case.keys, mode="linear")[0]
        # The first tokens draw attention, whatever they say.
        waves[:, :64] += 8
        return waves + noise * 0.05
    if case.scores == "period 128":
        return noise[:, :128].repeat(1, case.keys // 128) + noise * 0.01
    return {"normal": noise, "99% zeros": (noise - 2.33).relu(), "all equal": noise * 0}[case.scores]
