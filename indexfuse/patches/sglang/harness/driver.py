"""Runs SGLang's offline engine."""

import hashlib
from collections.abc import Sequence
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import GenerateReqInput

from indexfuse.indexer.config import Family, family_of, read_config
from indexfuse.patches.common.harness.driver import Launch, Reply, for_each

# A running request holds up to five, and the rest serve the prefix cache.
STATES_PER_REQUEST = 16


def arguments_for(launch: Launch) -> dict[str, Any]:
    arguments = {
        "model_path": str(launch.model),
        "skip_tokenizer_init": True,
        "host": "127.0.0.1",
        "log_level": "info",
        "random_seed": 0,
        "context_length": launch.context_length,
        "max_total_tokens": launch.cache_tokens,
        "chunked_prefill_size": launch.chunk_tokens,
        "max_running_requests": launch.max_requests,
        "cuda_graph_bs_decode": launch.decode_graph_requests,
        "cuda_graph_bs_prefill": list(launch.prefill_graph_tokens),
    }
    family = family_of(read_config(launch.model))
    if family is Family.QSA:
        # By default, recurrent states take half of the free memory, whatever the cache's size.
        arguments["max_mamba_cache_size"] = STATES_PER_REQUEST * launch.max_requests
    if family is Family.V4:
        # The default tenth of so small a cache would not hold two chunks' sliding windows.
        arguments["swa_full_tokens_ratio"] = 0.5
    if launch.deterministic:
        arguments["enable_deterministic_inference"] = True
    if not launch.graphs:
        arguments |= {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}
    if launch.drafts:
        arguments |= {
            "speculative_algorithm": "EAGLE",
            "speculative_eagle_topk": 1,
            "speculative_num_steps": launch.drafts,
            "speculative_num_draft_tokens": launch.drafts + 1,
        }
    return {**arguments, **launch.engine_arguments}


class Driver:
    def __init__(self, launch: Launch) -> None:
        arguments = arguments_for(launch)
        self._returns_selections = bool(arguments.get("enable_return_indexer_topk"))
        self._engine = Engine(**arguments)

    def generate(
        self, prompts: Sequence[list[int]], new_tokens: int | Sequence[int], *, logprobs: bool = True
    ) -> list[Reply]:
        # Engine.generate cannot ask for the indexer's selections, so this goes one level below it.
        request = GenerateReqInput(
            input_ids=list(prompts),
            sampling_params=[
                {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
                for count in for_each(prompts, new_tokens)
            ],
            return_logprob=logprobs,
            return_indexer_topk=self._returns_selections,
        )
        answers = self._engine.tokenizer_manager.generate_request(request, None)
        return [self._reply(answer) for answer in self._engine.loop.run_until_complete(anext(answers))]

    def prompt_logprobs(self, prompt: list[int], last: int) -> list[float]:
        # The first token that is asked for gets no logprob.
        answer = self._engine.generate(
            input_ids=prompt,
            sampling_params={"temperature": 0, "max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=len(prompt) - last - 1,
        )
        return [logprob for logprob, *_ in answer["meta_info"]["input_token_logprobs"][-last:]]

    def _reply(self, answer: dict[str, Any]) -> Reply:
        details = answer["meta_info"]
        return Reply(
            tokens=list(answer["output_ids"]),
            logprobs=[logprob for logprob, *_ in details.get("output_token_logprobs", ())],
            cached_tokens=details["cached_tokens"],
            selections=_digest(details["indexer_topk"]) if self._returns_selections else "",
            accepted_drafts=details.get("spec_num_correct_drafts", 0),
        )

    def clear_prefix_cache(self) -> None:
        # SGLang refuses while the last request's overlapped step is still in flight.
        if not any(self._engine.flush_cache().success for _ in range(100)):
            raise RuntimeError("SGLang did not clear its prefix cache.")

    def close(self) -> None:
        self._engine.shutdown()


def _digest(encoded: str) -> str:
    return hashlib.sha256(encoded.encode()).hexdigest()
