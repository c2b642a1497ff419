"""The serving suite on an operator's own checkpoint and GPUs, with a verdict for a bug report."""

import re
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton

from indexfuse.indexer.config import positive_integer, read_config
from indexfuse.indexer.spec import engine_spec
from indexfuse.patches.common.harness.driver import Launch, cache_bytes, size_argument
from indexfuse.tools.bench import quality, serving
from indexfuse.tools.bench.quality import Quality
from indexfuse.tools.bench.ranks import TENSOR_PARALLEL, usable_gpus
from indexfuse.tools.bench.workloads import CASES, DECODING_REQUESTS, LONGEST_CONTEXT, K
from indexfuse.tools.verify.records import RunFolder

CONTEXT_ARGUMENT = {"sglang": "context_length", "vllm": "max_model_len"}
CACHE_TOKENS = 160 * K
# What an engine needs on each GPU beside its weights and its cache.
WORKING_BYTES = 12 << 30
ROUNDS_ALONE = 7
_SECRET = re.compile(r"(^|_)(key|token|secret|password)$", re.IGNORECASE)


@dataclass
class Verdict:
    set_up: str
    arguments: dict[str, Any]
    took_turns: bool
    worker: str = ""
    ratios: dict[str, float] = field(default_factory=dict)
    quality: Quality | None = None

    def __str__(self) -> str:
        method = "the sides taking turns" if self.took_turns else "one side after the other"
        worst, best = (choose(self.ratios, key=self.ratios.__getitem__) for choose in (min, max))
        mean, cases = statistics.geometric_mean(self.ratios.values()), len(self.ratios)
        lines = [
            f"indexfuse {self.worker}",
            self.set_up,
            f"Arguments: {', '.join(f'{name}={value}' for name, value in self.arguments.items())}",
            f"Speed: {mean:.2f} times stock's, as the geometric mean of {cases} cases, with {method}.",
            f"  best {self.ratios[best]:.2f} ({best}), worst {self.ratios[worst]:.2f} ({worst}).",
            *(self.quality.lines() if self.quality else ["Quality: not measured. Add --prompts FILE."]),
        ]
        return "\n".join(lines)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: "***" if _SECRET.search(name) else _without_secrets(each) for name, each in value.items()}
    return [*map(_without_secrets, value)] if isinstance(value, list) else value


def _name_of(folder: Path) -> str:
    """In the hub's cache, the folder itself has only a commit's name."""
    return folder.parents[1].name.removeprefix("models--") if folder.parent.name == "snapshots" else folder.name


class Comparison:
    """Whatever would stop it raises when it is made, before an engine loads for minutes."""

    def __init__(
        self,
        engine: str,
        model: Path,
        arguments: Mapping[str, Any],
        prompts: Sequence[Path],
        deterministic: bool,
    ) -> None:
        config, replicas = read_config(model), size_argument(arguments, "data_parallel_size")
        if not arguments.get("enable_dp_attention"):
            replicas *= size_argument(arguments, "dp_size")
        stages = size_argument(arguments, "pipeline_parallel_size") * size_argument(arguments, "pp_size")
        self._engine, self._model, self._deterministic = engine, model, deterministic
        self._arguments = {TENSOR_PARALLEL[engine]: max(usable_gpus() // (stages * replicas), 1), **arguments}
        longest = min(positive_integer(config, "max_position_embeddings"), LONGEST_CONTEXT)
        self._positions = size_argument(arguments, CONTEXT_ARGUMENT[engine], longest)
        self._cases = [name for name, case in CASES.items() if case.positions <= self._positions]
        if not self._cases:
            shortest = min(case.positions for case in CASES.values())
            raise ValueError(
                f"The context is {self._positions} tokens, but the shortest case needs {shortest}."
            )
        spec = engine_spec(config)
        limits = {"budget": spec.top_k * spec.tokens_per_key, "positions": min(self._positions, CACHE_TOKENS)}
        self._prompts = quality.read_prompts(prompts, model, **limits) if prompts else []

        shards = size_argument(self._arguments, TENSOR_PARALLEL[engine]) * stages
        weights = sum(path.stat().st_size for path in model.glob("*.safetensors")) // shards
        # vLLM does not start unless a request of the whole context fits.
        self._cache_tokens = max(CACHE_TOKENS, self._positions + K)
        cache = cache_bytes(config, self._cache_tokens)
        gpu = torch.cuda.get_device_properties(0)
        self.verdict = Verdict(
            f"{_name_of(model.resolve())} on {shards * replicas} x {gpu.name}, "
            f"torch {torch.__version__}, Triton {triton.__version__}",
            _without_secrets(self._arguments),
            took_turns=2 * (weights + cache + WORKING_BYTES) <= gpu.total_memory,
        )

    def measure(self) -> Iterator[tuple[str, str, serving.Timing]]:
        """As `serving.measure`. Afterwards, `verdict` is complete."""
        with tempfile.TemporaryDirectory(prefix="indexfuse-") as folder:
            # Logs and reports go beside the model, and so must not go into the operator's folder.
            for path in self._model.resolve().iterdir():
                if path.suffix != ".log" and path.name != "report.json":
                    Path(folder, path.name).symlink_to(path)
            launch = Launch(
                Path(folder), engine_arguments=self._arguments, deterministic=self._deterministic,
                max_requests=DECODING_REQUESTS + 1, chunk_tokens=8 * K, context_length=self._positions,
                cache_tokens=self._cache_tokens, prefill_graph_tokens=(128, 512, 1024, 1536),
                smaller_graphs=(1, 16, DECODING_REQUESTS),
            )  # fmt: skip
            for case, timing in (self._in_turns if self.verdict.took_turns else self._one_by_one)(launch):
                self.verdict.ratios[case] = timing.stock_us / timing.ours_us
                yield case, serving.mode_name(launch), timing
            report = RunFolder(launch.model).report()
            self.verdict.worker = report.headline() if report else ""

    def _readings(self, side: serving.Side) -> list[quality.Reading]:
        """An engine that has answered this is up, even if there are no prompts."""
        return [side(quality.QUALITY, self._prompts) for _ in range(2)]

    def _judge(self, stock: Sequence[quality.Reading], ours: Sequence[quality.Reading]) -> None:
        if self._prompts:
            self.verdict.quality = Quality.of(stock, ours)

    def _in_turns(self, launch: Launch) -> Iterator[tuple[str, serving.Timing]]:
        # Ours first, since it is the one that may refuse. Together, each would misjudge the free memory.
        with serving.started_side(self._engine, launch, enable=True) as ours:
            our_readings = self._readings(ours)
            serving.mode_name(launch)
            with serving.started_side(self._engine, launch, enable=False) as stock:
                self._judge(self._readings(stock), our_readings)
                for case in self._cases:
                    serving.warm_up(case, (stock, ours))
                    yield case, serving.take_turns(case, stock, ours)

    def _one_by_one(self, launch: Launch) -> Iterator[tuple[str, serving.Timing]]:
        def rounds(case: str, side: serving.Side) -> list[float]:
            serving.warm_up(case, [side])
            return [side(case, number) for number in range(ROUNDS_ALONE)]

        with serving.started_side(self._engine, launch, enable=True) as ours:
            our_readings = self._readings(ours)
            serving.mode_name(launch)
            our_times = {case: rounds(case, ours) for case in self._cases}
        with serving.started_side(self._engine, launch, enable=False) as stock:
            self._judge(self._readings(stock), our_readings)
            for case in self._cases:
                yield case, serving.summarise([*zip(rounds(case, stock), our_times[case], strict=True)])
