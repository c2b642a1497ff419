"""The conditions for replacing an indexer that are the same in both engines."""

from collections.abc import Collection, Mapping

from indexfuse.hooks import Host, NotNeeded, Unsupported
from indexfuse.indexer.config import is_qsa
from indexfuse.settings import Settings, SettingsError

DSA_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")


def require_dsa(host: Host) -> None:
    """Raises unless this is a DSA model that indexfuse can serve on this GPU."""
    if is_qsa(host.model_config):
        raise NotNeeded("the model has a QSA indexer, which runs stock")
    if host.model_config.get("model_type") == "deepseek_v4":
        raise NotNeeded("the model has a DeepSeek-V4 indexer, which runs stock")
    if host.model_config.get("index_topk") is None:
        raise NotNeeded("the model has no DSA indexer")

    import torch

    from indexfuse.indexer.spec import IndexerSpec
    from indexfuse.kernels.launch import INTERPRETED, target_of

    architecture = (host.model_config.get("architectures") or ["an unnamed architecture"])[0]
    try:
        IndexerSpec.from_config(host.model_config)
    except ValueError as error:
        raise Unsupported(f"{architecture}: {str(error).removeprefix('config: ').rstrip('.')}") from error
    if architecture not in DSA_ARCHITECTURES:
        raise Unsupported(f"the indexer of {architecture} is not handled")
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
