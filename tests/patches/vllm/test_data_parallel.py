from types import SimpleNamespace
from unittest import mock

import tests.patches.vllm.support  # noqa: F401

# isort: split
from indexfuse.patches.common.harness.driver import Launch
from indexfuse.patches.vllm.harness import data_parallel, driver
from indexfuse.tools.models import small


def test_the_driver_spreads_a_batch_over_data_parallel_ranks(monkeypatch, tmp_path):
    async def answer(prompt, options, name, *, data_parallel_rank):
        for count in range(1, options.max_tokens + 1):
            output = SimpleNamespace(token_ids=prompt["prompt_token_ids"] * count, logprobs=None)
            yield SimpleNamespace(outputs=[output], num_cached_tokens=data_parallel_rank)

    engine = mock.create_autospec(data_parallel.AsyncLLM, instance=True)
    engine.generate.side_effect, engine.reset_prefix_cache.side_effect = answer, [False, True]
    monkeypatch.setattr(data_parallel.AsyncLLM, "from_engine_args", lambda arguments: engine)
    small.write_config(tmp_path, small.small_config(small.find_config("glm-5")), "vllm")
    two_ranks = driver.Driver(Launch(tmp_path, engine_arguments={"data_parallel_size": 2}))

    replies = two_ranks.generate([[7], [8], [9]], [3, 1, 2])
    assert [(each.tokens, each.cached_tokens) for each in replies] == [([7, 7, 7], 0), ([8], 1), ([9, 9], 0)]
    two_ranks.clear_prefix_cache()
    assert engine.reset_prefix_cache.await_count == 2
