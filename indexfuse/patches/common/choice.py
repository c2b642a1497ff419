"""Choosing a worker's `Mode`, from its model, its GPU, the engine's arguments and the settings."""

from dataclasses import dataclass, replace

import torch

from indexfuse.hooks import Unsupported
from indexfuse.indexer.mode import Front, Mode
from indexfuse.indexer.spec import Family, IndexerSpec
from indexfuse.kernels.common.launch import INTERPRETED, Target, target_of
from indexfuse.settings import SPLIT_VARIABLE, Settings, SettingsError

AMPERE, HOPPER = 8, 9
SPLIT_IS_SET = f"{SPLIT_VARIABLE} is set"


@dataclass(frozen=True)
class Gpu:
    # The major compute capability. Zero on ROCm, which reports 9 as Hopper does.
    generation: int
    target: Target


def worker_device() -> torch.device:
    if not INTERPRETED and not torch.cuda.is_available():
        raise Unsupported("there is no GPU")
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device())


def gpu_of(device: torch.device) -> Gpu:
    target = target_of(device)
    return Gpu(0 if torch.version.hip else HOPPER if INTERPRETED else target.arch // 10, target)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What an engine's release and arguments mean for the indexer. A text is empty, or names the cause."""

    deterministic: bool = False
    # Stock serves with these.
    unhandled: str = ""
    # The operator asked for one of the engine's top-k kernels by name.
    chosen_top_k: str = ""
    # These only tune kernels that we replace.
    without_effect: str = ""
    # These rule out the portable path.
    not_portable: str = ""
    why_selection_alone: str = ""
    why_engine_front: str = ""
    # Steps of at least so many tokens take the engine's front, whatever the others take.
    engine_front_from: int | None = None
    why_split: str = ""
    # Whether stock rotates its keys. None if this cache has no basis.
    stock_hadamard: bool | None = None
    # Why some keys would keep stock's basis, and through what other servers read the pages.
    why_stock_basis: str = ""
    shares_pages: str = ""
    pow2_scales: bool = False
    # Set where the engine or its operator limits the memory for scores.
    reserved_bytes: int | None = None
    # Whether two batches can be on the GPU at once.
    overlaps_batches: bool = False


def choose_mode(spec: IndexerSpec, gpu: Gpu, setup: Setup, settings: Settings) -> Mode:
    """Raises `Unsupported` where stock must serve. It reads nothing but its arguments."""
    if setup.unhandled:
        raise Unsupported(f"not handled with {setup.unhandled}")
    if setup.chosen_top_k:
        raise Unsupported(
            f"{setup.chosen_top_k} keeps the engine's top-k, so answers may not repeat and are no faster"
        )
    if settings.portable and gpu.generation not in (AMPERE, HOPPER):
        # The engines keep other cache layouts there.
        raise Unsupported("INDEXFUSE_PORTABLE needs an Ampere, Ada or Hopper GPU")
    is_dsa, generation = spec.family is Family.DSA, AMPERE if settings.portable else gpu.generation
    # There the engines have no DSA kernels, so ours must score and attend.
    portable = is_dsa and generation == AMPERE
    mode = Mode(
        target=gpu.target.as_ampere() if settings.portable else gpu.target,
        front=Front.ENGINE,
        invariant=setup.deterministic,
        scratch_bytes=min(settings.scratch_bytes, setup.reserved_bytes or settings.scratch_bytes),
        shares_scratch=not setup.overlaps_batches,
    )
    reasons = {
        "INDEXFUSE_SELECTION_ONLY is set": settings.selection_only,
        "not a Hopper GPU": generation != HOPPER and not portable,
        # V4 and QSA keep the engine's front anyway, so their split path keeps its scorer too.
        SPLIT_IS_SET: settings.split and not is_dsa,
    }
    why_alone = next((reason for reason, holds in reasons.items() if holds), setup.why_selection_alone)
    hadamard = _basis(setup, settings, writes_keys=is_dsa and not why_alone)
    if why_alone:
        return replace(mode, scores=False, reason=why_alone)
    if not is_dsa:
        return replace(mode, queries=spec.family is Family.V4)
    if portable and setup.not_portable:
        raise Unsupported(f"the portable path is not handled with {setup.not_portable}")
    why_split = SPLIT_IS_SET if settings.split else setup.why_split
    return replace(
        mode,
        front=Front.ENGINE if setup.why_engine_front else Front.SPLIT if why_split else Front.FUSED,
        engine_front_from=None if setup.why_engine_front else setup.engine_front_from,
        reason=setup.why_engine_front or why_split,
        hadamard=hadamard,
        pow2_scales=setup.pow2_scales,
        portable=portable,
    )


def _basis(setup: Setup, settings: Settings, *, writes_keys: bool) -> bool | None:
    """Whether keys are Hadamard-rotated. Pages carry no marker, so shared ones must stay stock's."""
    if setup.stock_hadamard is None or settings.hadamard in (None, setup.stock_hadamard):
        return setup.stock_hadamard
    setting = f"INDEXFUSE_HADAMARD={int(not setup.stock_hadamard)}"
    if not writes_keys:
        raise Unsupported(f"{setting} cannot reach the engine's key writer")
    if setup.shares_pages:
        raise SettingsError(
            f"{setting} would write index pages that stock engines misread, "
            f"and they are shared through {setup.shares_pages}. Unset it."
        )
    if setup.why_stock_basis:
        raise Unsupported(f"{setting} is not handled with {setup.why_stock_basis}")
    return settings.hadamard
