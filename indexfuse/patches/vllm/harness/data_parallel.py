"""The calls that the driver makes of `LLM`, which refuses data parallelism, on the server's engine."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM


class DataParallelLLM:
    def __init__(self, **arguments: Any) -> None:
        self._run, self._ranks = asyncio.Runner().run, arguments["data_parallel_size"]
        self.llm_engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**{"disable_log_stats": True, **arguments}))

    def generate(self, prompts: Sequence[Any], options: Sequence[Any], *, use_tqdm: bool) -> list[Any]:
        """A prompt's place in the batch picks its rank, so every rank gets work and finds its own prefixes."""

        async def answer(place: int) -> Any:
            outputs = self.llm_engine.generate(
                prompts[place], options[place], uuid.uuid4().hex, data_parallel_rank=place % self._ranks
            )
            return [each async for each in outputs][-1]

        async def answer_all() -> list[Any]:
            return await asyncio.gather(*map(answer, range(len(prompts))))

        return self._run(answer_all())

    def reset_prefix_cache(self) -> bool:
        return bool(self._run(self.llm_engine.reset_prefix_cache()))
