"""Capture vLLM's PIECEWISE graphs, compiled or breakable, with worst-case host-side bounds."""

import contextlib
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from indexfuse.hooks import Call, Capture, NotNeeded, Patch, PatchContext, Unsupported, hookimpl
from indexfuse.hooks.capture import BoundError, raise_to_bounds, worst_case_bounds
from indexfuse.hooks.seams import Seam, resolve
from indexfuse.hooks.specs import plugin_manager
from indexfuse.patches.vllm.engine import ENGINE
from indexfuse.patches.vllm.targets import CAPTURE, METADATA_MAKERS

METADATA = "CommonAttentionMetadata"
# FlexAttention compiles again for a new bound. Static sinks add to it, and overrun their block table.
EXACT_LENGTH_BUILDERS = {"FlexAttentionMetadataBuilder", "StaticSinkAttentionBuilder"}


class BuiltInBounds:
    @hookimpl
    def indexfuse_capture_bounds(self, capture: Capture) -> dict[str, int]:
        """What vLLM itself gives a FULL graph."""
        return {"max_seq_len": capture.max_model_len}


def _describe(config: Any, num_tokens: int) -> Capture:
    # Read for each graph: vLLM may shorten max_model_len to fit the memory, after the model has loaded.
    limit = config.model_config.max_model_len
    return Capture(engine=ENGINE.name, num_tokens=num_tokens, max_model_len=limit, engine_config=config)


def _exact_length_builders(config: Any) -> set[str]:
    builders = set()
    for layer in config.compilation_config.static_forward_context.values():
        # Experts and other layers without a backend are listed here too.
        with contextlib.suppress(AttributeError, AssertionError, NotImplementedError):
            builders |= {base.__name__ for base in layer.get_attn_backend().get_builder_cls().__mro__}
    return builders & EXACT_LENGTH_BUILDERS


@contextlib.contextmanager
def _metadata_raised_to(bounds: Mapping[str, int]) -> Iterator[None]:
    """In place only while a dummy batch is prepared, so that real steps run stock code."""

    def make(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        metadata = stock(*args, **kwargs)
        raise_to_bounds(metadata, bounds)
        return metadata

    with contextlib.ExitStack() as undo:
        for module in map(importlib.import_module, METADATA_MAKERS):
            undo.callback(Seam(module, METADATA, lambda stock: functools.partial(make, stock)).install())
        yield


def _apply(context: PatchContext) -> None:
    config = context.host.engine_config
    if config.compilation_config.cudagraph_mode.name == "NONE":
        raise NotNeeded("CUDA graphs are off")
    if not getattr(config, "use_v2_model_runner", True):
        raise NotNeeded("the V1 runner captures PIECEWISE graphs without attention metadata")

    context.require(*(f"{module}:{METADATA}" for module in METADATA_MAKERS))
    fields = dataclasses.fields(resolve(f"{METADATA_MAKERS[0]}:{METADATA}"))
    # The other integers are the batch's exact sizes.
    known = {field.name for field in fields if field.name.startswith("max_")}
    bounds_for = functools.partial(worst_case_bounds, plugin_manager(BuiltInBounds()), known=known)
    try:
        context.note(" and ".join(sorted(bounds_for(_describe(config, num_tokens=1)))))
    except BoundError as error:
        raise Unsupported(str(error)) from error

    @functools.cache
    def report_stock_capture(builder: str) -> None:
        message = "indexfuse: %s needs exact lengths, so graphs are captured with the dummy batch's bounds."
        logging.getLogger(ENGINE.logger).warning(message, builder)

    @context.wrap(CAPTURE)
    def capture(call: Call, self: Any, create_forward_fn: Callable[..., Any]) -> Any:
        if builders := _exact_length_builders(self.vllm_config):
            report_stock_capture(min(builders))
            return call()

        def prepare(desc: Any, *args: Any, **kwargs: Any) -> Any:
            if desc.cg_mode.name != "PIECEWISE":
                return create_forward_fn(desc, *args, **kwargs)
            with _metadata_raised_to(bounds_for(_describe(self.vllm_config, desc.num_tokens))):
                return create_forward_fn(desc, *args, **kwargs)

        return call(create_forward_fn=prepare)


PATCH = Patch(
    name="capture-bounds",
    engine="vllm",
    target=CAPTURE,
    releases=">=0.30",
    tested=">=0.30,<=0.36.0",
    why="PIECEWISE graphs are captured with the dummy batch's max_seq_len, so a host branch on it "
    "keeps its short-context side in every replay.",
    until="vLLM captures PIECEWISE graphs with worst-case bounds, as it does FULL ones.",
    apply=_apply,
)
