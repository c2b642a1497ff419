"""The conditions for replacing an indexer that are the same in both engines."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from indexfuse.hooks import Host, NotNeeded, Unsupported
from indexfuse.indexer.config import ARCHITECTURES, MODEL_TYPES, Family, family_of

if TYPE_CHECKING:
    from indexfuse.indexer.spec import IndexerSpec


def text_config_of(model: Any) -> dict[str, Any]:
    """From either engine's ModelConfig. A multimodal model names its architecture only at the top."""
    return {**model.hf_text_config.to_dict(), "architectures": model.hf_config.architectures}


def require_any_family(host: Host) -> None:
    if family_of(host.model_config) is None:
        raise NotNeeded("the model has no indexer")


def require_family(host: Host, family: Family) -> None:
    if family_of(host.model_config) is not family:
        raise NotNeeded(f"the model has no {family.name} indexer")


def check_model(config: Mapping[str, Any]) -> "IndexerSpec":
    """Raises unless indexfuse computes this model's indexer."""
    from indexfuse.indexer.spec import engine_spec

    architecture = (config.get("architectures") or ["an unnamed architecture"])[0]
    try:
        spec = engine_spec(config)
    except ValueError as error:
        raise Unsupported(f"{architecture}: {str(error).removeprefix('config: ').rstrip('.')}") from error
    # Another architecture may wrap a model that we know, but it never reaches the seams.
    if ARCHITECTURES.get(architecture) not in MODEL_TYPES[spec.family]:
        raise Unsupported(f"the indexer of {architecture} is not handled")
    return spec


def on_rocm() -> bool:
    import torch

    return torch.version.hip is not None


def require_indexer(host: Host, family: Family) -> "IndexerSpec":
    """Raises unless this is a model of that family that indexfuse can serve on this GPU."""
    require_family(host, family)
    spec = check_model(host.model_config)
    if on_rocm() and family is not Family.DSA:
        raise Unsupported(f"the engines' ROCm paths for {family.name} are not handled")
    return spec


def in_use(features: Mapping[str, object]) -> str:
    return ", ".join(name for name, is_on in features.items() if is_on)


def refuse(features: Mapping[str, object]) -> None:
    if names := in_use(features):
        raise Unsupported(f"not handled with {names}")


def weight_blocks(host: Host) -> list[int]:
    quantization = host.model_config.get("quantization_config") or {}
    return list(quantization.get("weight_block_size") or ())


def has_usual_blocks(host: Host) -> bool:
    from indexfuse.indexer.weights import BLOCK

    return weight_blocks(host) == [BLOCK, BLOCK]


def has_usual_latents(config: Mapping[str, Any]) -> bool:
    from indexfuse.kernels.common.layout import LATENT_DIM, LATENT_ROPE_DIM

    return (config.get("kv_lora_rank"), config.get("qk_rope_head_dim")) == (LATENT_DIM, LATENT_ROPE_DIM)
