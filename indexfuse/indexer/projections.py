"""The indexer's GEMMs."""

from collections.abc import Callable

import torch

from indexfuse.kernels.layout import HEAD_DIM


def linear_fp32(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T`, unrounded: gates rounded to bf16 would create ties between keys."""
    if inputs.is_cuda and inputs.dtype == weight.dtype != torch.float32 and len(inputs):
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    return inputs.float() @ weight.float().T


def project_key_and_gates(hidden: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One GEMM over `weight`, which is wk's rows and then weights_proj's."""
    both = linear_fp32(hidden, weight)
    return both[:, :HEAD_DIM], both[:, HEAD_DIM:]


def project_all(
    hidden: torch.Tensor,
    key_gates_weight: torch.Tensor,
    project_queries: Callable[[], torch.Tensor],
    side_stream: torch.cuda.Stream | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries [tokens, heads, 128], key and gates. With `side_stream`, the two GEMMs overlap."""
    if side_stream is None:
        key, gates = project_key_and_gates(hidden, key_gates_weight)
        queries = project_queries()
    else:
        main_stream = torch.cuda.current_stream()
        side_stream.wait_stream(main_stream)
        # The main stream's work goes first. The other order makes a graph fan out over new streams.
        queries = project_queries()
        with torch.cuda.stream(side_stream):
            key, gates = project_key_and_gates(hidden, key_gates_weight)
        main_stream.wait_stream(side_stream)
    return queries.unflatten(1, (-1, HEAD_DIM)), key, gates
