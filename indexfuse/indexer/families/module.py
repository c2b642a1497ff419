"""What the three public modules share."""

import os
from typing import ClassVar, Self

import torch
from torch import nn

from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import Family, IndexerSpec, check_spec
from indexfuse.indexer.weights import NamedTensors, WeightLoader
from indexfuse.kernels.common.launch import has_kernels, target_of
from indexfuse.settings import Settings


class IndexerModule(nn.Module):
    """A whole indexer that needs no engine. It checks each call, and then runs a `LayerIndexer`."""

    FAMILY: ClassVar[Family]

    def __init__(self, spec: IndexerSpec, *, device: torch.device | str = "cpu", fused: bool = True) -> None:
        super().__init__()
        check_spec(spec, self.FAMILY)
        self.spec, self.fused, self.portable = spec, fused, False
        self.cos_sin = spec.cos_sin(device)
        self._loader = WeightLoader()
        self._add_parameters(self.cos_sin.device)

    @classmethod
    def from_config(cls, config: object, *, device: torch.device | str = "cpu") -> Self:
        """Follows DISABLE_DSA_INDEXER_FUSION, INDEXFUSE_HADAMARD and INDEXFUSE_PORTABLE, as the plugin does."""
        settings = Settings.from_environment(os.environ)
        spec = IndexerSpec.from_config(
            config, hadamard=cls.FAMILY is not Family.QSA and bool(settings.hadamard)
        )
        module = cls(spec, device=device, fused=not settings.split)
        module.portable = settings.portable
        return module

    def _add_parameters(self, device: torch.device) -> None:
        raise NotImplementedError

    def checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        """Where each checkpoint tensor goes."""
        raise NotImplementedError

    def load_weights(self, tensors: NamedTensors) -> set[str]:
        """Copy checkpoint tensors in, in place. Returns the names of those that were completed.

        Names may carry a prefix that ends in `indexer.`. Nothing changes if a tensor is refused.
        """
        return self._loader.load(tensors, self.checkpoint_tensors())

    @property
    def runs_fused(self) -> bool:
        return self.fused and has_kernels(self.cos_sin.device)

    @property
    def mode(self) -> Mode:
        """The next call's. A module can be moved, or given an adapter, at any time."""
        target = target_of(self.cos_sin.device)
        front = Front.FUSED if self.runs_fused else Front.SPLIT
        return Mode(target=target.as_ampere() if self.portable else target, front=front)
