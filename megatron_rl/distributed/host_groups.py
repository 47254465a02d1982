"""The gloo groups that carry small Python objects beside Megatron's NCCL groups."""

from megatron.core import parallel_state

from megatron_rl.distributed import ranks


def ensure_host_groups() -> None:
    """Make the gloo groups of the present layout, unless they exist. Every rank must call it."""
    ranks.add_host_groups(
        [
            parallel_state.get_data_parallel_group(),
            parallel_state.get_data_parallel_group(with_context_parallel=True),
            parallel_state.get_context_parallel_group(),
            parallel_state.get_pipeline_model_parallel_group(),
        ]
    )
