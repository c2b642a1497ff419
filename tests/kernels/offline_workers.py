"""What `offline` launches: the workers that its GPU would get, and then what only the API reaches."""

import itertools
from dataclasses import replace

import torch

from indexfuse import IndexerSpec, QSAIndexer, V4Indexer, select_topk, sparse_attention
from indexfuse.indexer.families.dsa_layer import Destination, DSALayer, Weights
from indexfuse.indexer.layer import LayerIndexer
from indexfuse.indexer.mode import Mode
from indexfuse.indexer.step import Step
from indexfuse.kernels.attention.sparse import attend
from indexfuse.kernels.common.layout import PAGE_BYTES
from indexfuse.kernels.common.rows import Rows
from indexfuse.kernels.front.invariant import project_invariant
from indexfuse.kernels.front.prepare import FEW_TOKENS
from indexfuse.kernels.front.project import Matrix
from indexfuse.kernels.select.matrix import ScoreRows
from indexfuse.patches.common import warm_up as warm_up_module
from indexfuse.patches.common.choice import Gpu, Setup, choose_mode
from indexfuse.patches.common.v4_queries import QueryEncoder
from indexfuse.patches.common.warm_up import POSITIONS, SLOTS, warm_up, warm_up_attention
from indexfuse.settings import Settings
from tests.indexer.grouped_support import QSA, SMALL_QSA, SMALL_V4, grouped_weights
from tests.indexer.support import GLM5, V32
from tests.support import TARGET

warm_up_module.worker_device = lambda: torch.device("cpu")

HIDDEN, LATENT = 2048, 512
# Rows, the table's width, and how far the integer tensors are from their alignment.
STEPS = [(1, 1, 0), (16, 16, 1), (17, 17, 3), (100, 40, 0), (264, 512, 2), (257, 4096, 2)]


def integers(*shape, misalign=0, dtype=torch.int32):
    return torch.zeros(misalign + torch.Size(shape).numel(), dtype=dtype)[misalign:].view(shape)


def dsa_layer(spec, mode):
    weight = torch.zeros(spec.heads * 128, LATENT, dtype=torch.bfloat16)
    fp8 = Matrix(weight.to(torch.float8_e4m3fn), torch.ones(spec.heads, LATENT // 128))
    weights = Weights(
        key_gates=weight.new_zeros(128 + spec.heads, HIDDEN),
        wq_b=lambda latent: weight.new_zeros(len(latent), len(weight)),
        query_matrix=Matrix(weight) if spec.heads == 64 else fp8,
        norm_weight=torch.zeros(128),
        norm_bias=torch.zeros(128),
        cos_sin=torch.zeros(40, 64),
    )
    if spec.heads != 64:
        keys = Matrix(weight.new_zeros(128, HIDDEN).to(torch.float8_e4m3fn), torch.ones(1, HIDDEN // 128))
        weights = weights._replace(
            key_gates=weights.key_gates[128:], wk=lambda hidden: hidden[:, :128], key_matrix=keys
        )
    spec = replace(spec, q_lora_rank=LATENT, encoding=mode.encoding(spec.encoding))
    return DSALayer(spec, mode, lambda: weights)


class DSAWorker:
    def __init__(self, spec, mode):
        self.mode, self.layer = mode, dsa_layer(spec, mode)
        self.cache = torch.zeros(5, PAGE_BYTES, dtype=torch.uint8)
        self.latents = torch.zeros(4, 64, 576, dtype=torch.bfloat16)

    def warm_up(self):
        warm_up(self.layer, lambda: self.cache, forms=[SLOTS])
        if self.mode.portable or self.mode.invariant:
            warm_up_attention(16, 2048, self.latents, TARGET, paged=False)

    def serve(self):
        for shape in STEPS:
            (self.step if self.mode.scores else self.select_alone)(*shape)

    def step(self, rows, table_width, misalign=0, *, cramped_decode=True):
        """As decode and as prefill."""
        hidden, latent = (torch.zeros(rows, size, dtype=torch.bfloat16) for size in (HIDDEN, LATENT))
        positions, lengths = (
            integers(rows, misalign=misalign, dtype=each) for each in (torch.int64, torch.int32)
        )
        destination = Destination(positions, positions, self.cache)
        self.layer.write_keys(hidden, destination)
        queries = self.layer.prepare(hidden, latent, destination)
        cramped = LayerIndexer(self.layer.spec, replace(self.mode, scratch_bytes=table_width * 256))
        for layer, requests in (
            (cramped if cramped_decode else self.layer, None),
            (cramped, lengths),
            (self.layer, lengths),
        ):
            table = integers(rows if requests is None else 1, table_width, misalign=misalign)
            slots = layer.select(Step(Rows(table, lengths, requests, slot_table=table)), *queries, self.cache)
        if self.mode.portable or self.mode.invariant:
            q = torch.zeros(rows, 16, 576, dtype=torch.bfloat16)
            attend(q[..., :512], q[..., 512:], self.latents, slots, 0.1, TARGET)

    def select_alone(self, rows, table_width, misalign):
        lengths, table = integers(rows, misalign=misalign), integers(rows, table_width, misalign=misalign)
        scores = torch.empty(rows, table_width * 64 + misalign)[:, misalign:]
        for per_row, each in ((None, scores), (lengths, scores), (lengths, scores.bfloat16())):
            for mapping in ({}, {"slot_table": table, "requests": per_row}):
                self.layer.select_from_scores(ScoreRows(each, lengths, per_row, **mapping), 2048)


class QSAWorker:
    def __init__(self, spec, mode):
        self.mode, self.layer = mode, LayerIndexer(spec, replace(mode, scratch_bytes=16 << 20))
        self.cache = torch.zeros(3, 196, 128, dtype=torch.bfloat16)

    def warm_up(self):
        warm_up(self.layer, lambda: self.cache, [1, 4], [POSITIONS])

    def serve(self):
        for rows, options in [(1, {}), (68, {"rows_per_request": 4}), (33, {"requests": integers(33)})]:
            table, q = integers(rows, 400), self.cache.new_zeros(rows, 8, 128)[:, :4]
            if self.mode.scores:
                self.layer.select(Step(Rows(table, table[:, 0], **options)), q, None, self.cache)
            else:
                self.layer.select_from_scores(ScoreRows(table.float(), integers(rows)), self.layer.spec.top_k)


def workers(is_rocm):
    gpu = Gpu(0 if is_rocm else TARGET.arch // 10, TARGET)
    cases = [(DSAWorker, V32, Setup(stock_hadamard=True)), (QSAWorker, QSA, Setup())]
    if TARGET.arch == 90:
        cases.append((DSAWorker, V32, Setup(stock_hadamard=True, deterministic=True)))
    for kind, config, setup in cases:
        spec = IndexerSpec.from_config(config)
        yield kind(spec, choose_mode(spec, gpu, setup, Settings()))


def call_the_grouped_modules(dtype):
    zeros, hidden = integers(5), torch.zeros(5, 256, dtype=torch.bfloat16)
    for indexer, inputs, cache in [
        (V4Indexer.from_config(SMALL_V4), [hidden[:, :128]], torch.zeros(1, PAGE_BYTES, dtype=torch.uint8)),
        (QSAIndexer.from_config(SMALL_QSA), [], torch.zeros(1, 16, 128, dtype=dtype)),
    ]:
        indexer.load_weights(grouped_weights(indexer.spec))
        state, positions = indexer.new_state(1), torch.arange(5, dtype=zeros.dtype)
        # FP8 keys need less shared memory in the scorer, which is slow to compile for QSA.
        (indexer if dtype == torch.bfloat16 or TARGET.arch == 90 else indexer.prepare)(
            hidden,
            *inputs,
            cache=cache,
            positions=positions,
            requests=zeros,
            state=state,
            block_table=zeros[None],
        )


def call_the_rest():
    """One variant of each kernel is enough."""
    whole = Mode(target=TARGET, hadamard=True)
    worker = DSAWorker(IndexerSpec.from_config(V32), whole)
    for shape in ((5, 40), (264, 512)):
        worker.step(*shape, cramped_decode=False)
    worker.layer.to_slots(integers(2, 5), integers(2, 5), integers(2, 5))
    if TARGET.arch == 90:
        glm = IndexerSpec.from_config(GLM5)
        DSAWorker(glm, Mode(target=TARGET, pow2_scales=True)).step(5, 40)
        scaled = dsa_layer(glm, whole).weights()
        for matrix, tokens in itertools.product((scaled.query_matrix, scaled.key_matrix), (1, 100, 300)):
            project_invariant(torch.zeros(tokens, matrix.weight.shape[1]).bfloat16(), matrix, TARGET)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        call_the_grouped_modules(dtype)
    QueryEncoder(TARGET, True, FEW_TOKENS + 1).warm_up(64, torch.zeros(9, 32) * 1j, torch.int32)
    select_topk(torch.zeros(5, 40), integers(5), 5)
    latent, rope = torch.zeros(2, 64, 576, dtype=torch.bfloat16).tensor_split([512], dim=2)
    caches = [worker.latents, torch.zeros(4, 64, 656, dtype=torch.uint8)]
    # On Hopper, only this format takes the Triton kernel.
    for keys in caches + [caches[0].to(torch.float8_e4m3fn)] * (TARGET.arch == 90):
        sparse_attention(latent, rope, keys, integers(2, 2048), 0.1)
