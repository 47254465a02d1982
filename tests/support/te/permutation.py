"""Stands in for the Triton kernels of the permute fusion, in plain torch."""

import torch

KERNELS = [
    "make_row_id_map", "permute_with_mask_map", "unpermute_with_mask_map", "make_chunk_sort_map", "sort_chunks_by_map",
]  # fmt: skip


def make_row_id_map(routed_TE, tokens, experts):
    """For each token and expert, the row among the permuted tokens, or -1."""
    routed_ET = routed_TE.T.bool()
    return torch.where(routed_ET, routed_ET.flatten().cumsum(0).view(experts, tokens) - 1, -1).T.int().contiguous()


def _routes(rows_TE):
    """Each permuted row's token and expert."""
    expert_R, token_R = (rows_TE.T >= 0).nonzero(as_tuple=True)
    return token_R, expert_R


def permute_with_mask_map(states_TH, rows_TE, probs_TE, scale, pad_offsets, tokens, experts, rows, *_):
    token_R, expert_R = _routes(rows_TE)
    assert scale is None and pad_offsets is None and rows == len(token_R)
    return states_TH[token_R], None, None if probs_TE is None else probs_TE[token_R, expert_R]


def unpermute_with_mask_map(states_RH, rows_TE, merging_probs, probs_R, pad_offsets, tokens, experts, width):
    assert merging_probs is None and pad_offsets is None
    token_R, expert_R = _routes(rows_TE)
    states_TH = torch.zeros(tokens, width).index_add_(0, token_R, states_RH.float()).to(states_RH.dtype)
    if probs_R is None:
        return states_TH, None
    return states_TH, probs_R.new_zeros(tokens, experts).index_put_((token_R, expert_R), probs_R)


def make_chunk_sort_map(sizes, order, rows, chunks):
    """Each sorted row's source."""
    pieces = torch.arange(rows, dtype=torch.int32).split(sizes.tolist())
    return torch.cat([pieces[index] for index in order.tolist()])


def sort_chunks_by_map(states_RH, source_R, probs_R, rows, width, is_forward):
    source_R = source_R if is_forward else source_R.argsort()
    return states_RH[source_R], None if probs_R is None else probs_R[source_R]
