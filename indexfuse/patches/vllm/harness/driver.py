"""Runs vLLM's offline engine."""

import os
from collections.abc import Sequence
from typing import Any

from vllm import LLM, SamplingParams

from indexfuse.indexer.config import Family, family_of, read_config
from indexfuse.patches.common.harness.driver import Launch, Reply, cache_bytes, for_each
from indexfuse.patches.vllm import releases
from indexfuse.patches.vllm.harness.data_parallel import DataParallelLLM


def arguments_for(launch: Launch) -> dict[str, Any]:
    config = read_config(launch.model)
    arguments = {
        "model": str(launch.model),
        "skip_tokenizer_init": True,
        "seed": 0,
        "max_model_len": launch.context_length,
        "max_num_batched_tokens": launch.chunk_tokens,
        "max_num_seqs": launch.max_requests,
        "kv_cache_memory_bytes": cache_bytes(config, launch.cache_tokens),
        # With the cache's size given, this is only how much memory must be free at the start.
        "gpu_memory_utilization": 0.1,
        "enable_prefix_caching": True,
        "compilation_config": releases.graph_sizes(
            launch.decode_graph_requests, [*launch.prefill_graph_tokens]
        ),
    }
    if family_of(config) is Family.V4:
        arguments["kv_cache_dtype"] = "fp8"
    if not launch.graphs:
        arguments |= {"enforce_eager": True, "compilation_config": {}}
    if launch.drafts:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": launch.drafts}
    if launch.drafts and launch.deterministic:
        arguments["per_request_spec_decode_metrics"] = "summary"
    return {**arguments, **launch.engine_arguments}


class Driver:
    def __init__(self, launch: Launch) -> None:
        if launch.deterministic:
            os.environ["VLLM_BATCH_INVARIANT"] = "1"
        arguments = arguments_for(launch)
        self._engine = (DataParallelLLM if arguments.get("data_parallel_size", 1) > 1 else LLM)(**arguments)

    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int | Sequence[int], *, logprobs: bool = True
    ) -> list[Reply]:
        options = {
            "temperature": 0,
            "ignore_eos": True,
            "detokenize": False,
            "logprobs": 1 if logprobs else None,
        }
        greedy = [SamplingParams(max_tokens=count, **options) for count in for_each(prompts, new_tokens)]
        answers = self._engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return [_reply(answer) for answer in answers]

    def prompt_logprobs(self, prompt: list[int], last: int) -> list[float]:
        options = SamplingParams(max_tokens=1, temperature=0, detokenize=False, prompt_logprobs=0)
        (answer,) = self._engine.generate([{"prompt_token_ids": prompt}], [options], use_tqdm=False)
        pairs = zip(prompt[-last:], answer.prompt_logprobs[-last:], strict=True)
        return [step[token].logprob for token, step in pairs]

    def clear_prefix_cache(self) -> None:
        # vLLM refuses while the last request's blocks are still held.
        if not any(self._engine.reset_prefix_cache() for _ in range(100)):
            raise RuntimeError("vLLM did not clear its prefix cache.")

    def close(self) -> None:
        self._engine.llm_engine.engine_core.shutdown()


def _reply(answer: Any) -> Reply:
    (output,) = answer.outputs
    logprobs = [
        step[token].logprob for token, step in zip(output.token_ids, output.logprobs or (), strict=False)
    ]
    # How many steps accepted each number of drafts.
    steps = getattr(getattr(output, "spec_decode_metrics", None), "histogram", ())
    accepted = sum(drafts * count for drafts, count in enumerate(steps))
    return Reply(list(output.token_ids), logprobs, answer.num_cached_tokens or 0, accepted_drafts=accepted)
