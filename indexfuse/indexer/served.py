"""How each engine reads a DSA config and encodes its cache, for a module that must pick the same keys.

These are facts about the engines' cache formats. Their patches' tests hold them to the real classes.
"""

from indexfuse.indexer.config import Family, boolean, family_of, read_config
from indexfuse.indexer.spec import IndexerSpec

ENGINES = ("sglang", "vllm")


def served_spec(config: object, engine: str, hadamard: bool | None) -> IndexerSpec:
    """`hadamard` is the server's INDEXFUSE_HADAMARD, if that is set."""
    if engine not in ENGINES:
        raise ValueError(f"engine must be {' or '.join(map(repr, ENGINES))}, not {engine!r}.")
    values = read_config(config)
    if (family := family_of(values)) not in (Family.DSA, None):
        raise ValueError(
            f"engine is for {Family.DSA.value}. {family.value} has no deterministic mode to match."
        )
    # transformers' default for GLM is the other one.
    values["indexer_rope_interleave"] = interleaved = boolean(values, "indexer_rope_interleave", False)
    if engine == "vllm":
        unread = dict.fromkeys(("index_rope_dim", "index_k_norm_eps"))
        return IndexerSpec.from_config(
            values | unread, hadamard=bool(hadamard), pow2_query_scales=True, pow2_key_scales=True
        )
    if hadamard is None:
        always = boolean(values, "index_fused_neox_rope", False)
        hadamard = not interleaved and (always or boolean(values, "index_apply_hadamard", True))
    return IndexerSpec.from_config(values, hadamard=hadamard)
