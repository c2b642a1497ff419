"""What the three public modules share."""

import functools
import os
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import nn

from indexfuse.indexer.gradients import without_backward
from indexfuse.indexer.loader import NamedTensors, WeightLoader
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.packed import Chunk, PackedSequences
from indexfuse.indexer.served import served_spec
from indexfuse.indexer.spec import Family, IndexerSpec, check_spec
from indexfuse.indexer.weights import SCALE_SUFFIXES, CheckpointError
from indexfuse.kernels.common.launch import has_kernels, target_of
from indexfuse.kernels.common.layout import PAGE_SIZE
from indexfuse.settings import SPLIT_VARIABLE, VARIABLES, Settings

Prepare = TypeVar("Prepare", bound=Callable[..., tuple[torch.Tensor, ...]])


def inference_only(prepare: Prepare) -> Prepare:
    """`torch.no_grad` for a method that returns floats, from which autograd would expect a gradient."""

    @functools.wraps(prepare)
    def guarded(self: nn.Module, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():
            results = prepare(self, *arguments, **keywords)
        inputs = (*arguments, *keywords.values(), *self.parameters())
        return tuple(without_backward(prepare.__qualname__, each, *inputs) for each in results)

    return cast(Prepare, guarded)


def unloaded(*shape: int, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """NaN marks what was never loaded. Unlike a flag, it follows the values however they are set or copied."""
    return nn.Parameter(torch.full(shape, torch.nan, dtype=dtype, device=device), requires_grad=False)


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, without importing what some builds of torch lack."""
    return hasattr(tensor, "placements")


def may_wait(device: torch.device) -> bool:
    """Whether a call may read a flag from the device."""
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _refuse_quantised(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    # torch would cast the codes to bf16 and leave their scales out.
    own = {prefix + name: parameter for name, parameter in module.named_parameters()}
    for name, tensor in state_dict.items():
        if name in own:
            is_quantised = isinstance(tensor, torch.Tensor) and _is_code(tensor) and not _is_code(own[name])
        else:
            is_quantised = name.endswith(SCALE_SUFFIXES) and f"{name.rpartition('.')[0]}.weight" in own
        if is_quantised:
            raise CheckpointError(f"{name} is part of a quantised matrix. Use load_weights for those.")


def _is_code(tensor: torch.Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()


class IndexerModule(nn.Module):
    """A whole indexer that needs no engine. It checks each call, and then runs a `LayerIndexer`."""

    FAMILY: ClassVar[Family]

    def __init__(self, spec: IndexerSpec, *, device: torch.device | str = "cpu", fused: bool = True) -> None:
        super().__init__()
        check_spec(spec, self.FAMILY)
        self.spec, self.fused, self.portable = spec, fused, False
        self.engine: str | None = None
        self.cos_sin = spec.cos_sin(device)
        self._loader, self._seen_loaded = WeightLoader(), False
        self._add_parameters(self.cos_sin.device)
        for module in self.modules():
            module.register_load_state_dict_pre_hook(_refuse_quantised)
        self.register_load_state_dict_post_hook(type(self)._follow_parameters)

    @classmethod
    def from_config(
        cls, config: object, *, device: torch.device | str = "cpu", engine: str | None = None
    ) -> Self:
        """Follows DISABLE_DSA_INDEXER_FUSION, INDEXFUSE_HADAMARD and INDEXFUSE_PORTABLE, as the plugin does.

        With `engine`, cache bytes and picks are that engine's in its deterministic mode.
        """
        settings = Settings.from_environment(os.environ)
        if engine is None:
            spec = IndexerSpec.from_config(
                config, hadamard=cls.FAMILY is not Family.QSA and bool(settings.hadamard)
            )
        elif settings.split or settings.portable:
            variable = SPLIT_VARIABLE if settings.split else VARIABLES["portable"]
            raise ValueError(f"With {variable} set, a module cannot match {engine}. Unset it.")
        else:
            spec = served_spec(config, engine, settings.hadamard)
        module = cls(spec, device=device, fused=not settings.split)
        module.portable, module.engine = settings.portable, engine
        return module

    def _add_parameters(self, device: torch.device) -> None:
        raise NotImplementedError

    def _follow_parameters(self, *_: object) -> None:
        """Bring what is no parameter to where the parameters now are."""
        self.cos_sin = self.spec.cos_sin(next(self.parameters()).device)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._follow_parameters()
        return self

    def to_empty(self, *, device: torch.device | str | int | None, recurse: bool = True) -> Self:
        super().to_empty(device=device, recurse=recurse)
        for parameter in self.parameters(recurse):
            if parameter.is_floating_point():
                parameter.detach().fill_(torch.nan)
        self._loader, self._seen_loaded = WeightLoader(), False
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._seen_loaded = False
        if all(prefix + name in state_dict for name, _ in self.named_parameters()):
            self._loader = WeightLoader()

    def _tensors_in_use(self) -> dict[str, torch.Tensor]:
        return self.checkpoint_tensors()

    def _require_loaded(self) -> None:
        """Reads the weights once after each load. A captured call cannot, and computes NaN from such a one."""
        self._loader.finish()
        if sharded := [name for name, tensor in self.checkpoint_tensors().items() if is_sharded(tensor)]:
            raise ValueError(
                f"{sharded[0]} is sharded. Under FSDP, call the indexer inside the forward of the module that "
                "was given to fully_shard."
            )
        if self._seen_loaded or not may_wait(self.cos_sin.device):
            return
        tensors = self._tensors_in_use()
        if missing := [name for name, tensor in tensors.items() if tensor.is_meta or tensor.isnan().any()]:
            raise CheckpointError(f"These tensors were never loaded, or hold NaN: {', '.join(missing)}.")
        if self.cos_sin.is_meta:
            # Parameters that are assigned one by one pass no hook.
            self._follow_parameters()
        self._seen_loaded = True

    def _position_error(self, fact: str) -> ValueError:
        return ValueError(
            f"{fact}, but the RoPE table has positions 0 to {len(self.cos_sin) - 1}. "
            "The config's max_position_embeddings and RoPE scaling set its length."
        )

    def _packed(self, hidden: torch.Tensor, cu_seqlens: torch.Tensor) -> PackedSequences:
        packed = PackedSequences(cu_seqlens, len(hidden), PAGE_SIZE * self.spec.tokens_per_key, hidden.device)
        if packed.longest > len(self.cos_sin):
            raise self._position_error(f"cu_seqlens has a sequence of {packed.longest} tokens")
        return packed

    def _select_packed(
        self, hidden: torch.Tensor, packed: PackedSequences, width: int, select: Callable[[Chunk], torch.Tensor]
    ) -> torch.Tensor:
        picks = hidden.new_empty(len(hidden), width, dtype=torch.int32)
        picks[packed.end :] = -1
        for chunk in packed.chunks():
            picks[chunk.tokens] = select(chunk)
        return picks

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        """Where each checkpoint tensor goes."""
        raise NotImplementedError

    def load_weights(self, tensors: NamedTensors) -> set[str]:
        """Copy checkpoint tensors in, in place. Returns the names of those that were completed.

        Names may carry a prefix that ends in `indexer.`. Nothing changes if a tensor is refused.
        """
        completed = self._loader.load(tensors, self.checkpoint_tensors())
        self._seen_loaded = False
        return completed

    @property
    def runs_fused(self) -> bool:
        return self.fused and has_kernels(self.cos_sin.device)

    @property
    def mode(self) -> Mode:
        """The next call's. A module can be moved, or given an adapter, at any time."""
        target = target_of(self.cos_sin.device)
        front = Front.FUSED if self.runs_fused else Front.SPLIT
        return Mode(target=target.as_ampere() if self.portable else target, front=front, invariant=True)
