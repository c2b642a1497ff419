"""The conditions for replacing an indexer that are the same in both engines."""

from collections.abc import Collection, Mapping

from indexfuse.hooks import Host, NotNeeded, Unsupported
from indexfuse.settings import Settings, SettingsError

DSA_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")


def require_dsa(host: Host) -> None:
    """Raises unless this is a DSA model that indexfuse can serve on this GPU."""
    if host.model_config.get("index_topk") is None:
        raise NotNeeded("the model has no DSA indexer")
    architectures = host.model_config.get("architectures") or ["an unnamed architecture"]
    if architectures[0] not in DSA_ARCHITECTURES:
        raise Unsupported(f"the indexer of {architectures[0]} is not handled")

    import torch

    from indexfuse.indexer.spec import IndexerSpec
    from indexfuse.kernels.launch import INTERPRETED, target_of

    try:
        IndexerSpec.from_config(host.model_config)
    except ValueError as error:
        raise Unsupported(str(error).rstrip(".")) from error
    if not INTERPRETED:
        if not torch.cuda.is_available():
            raise Unsupported("there is no GPU")
        if target_of(torch.device("cuda", torch.cuda.current_device())).arch != 90:
            raise Unsupported(f"{torch.cuda.get_device_name()} is not a Hopper GPU")


def refuse_modes(modes: Mapping[str, object]) -> None:
    if active := [name for name, is_on in modes.items() if is_on]:
        raise Unsupported(f"not handled with {', '.join(active)}")


def cache_basis(settings: Settings, stock_hadamard: bool, shared_through: Collection[str]) -> bool:
    """Whether keys are Hadamard-rotated. Pages carry no marker, so shared ones must stay stock's."""
    if settings.hadamard in (None, stock_hadamard):
        return stock_hadamard
    if shared_through:
        raise SettingsError(
            f"INDEXFUSE_HADAMARD={int(not stock_hadamard)} would write index pages that stock engines "
            f"misread, and {' and '.join(shared_through)} shares them. Unset it."
        )
    return not stock_hadamard
