"""Which samples go into which micro-batch."""

from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.schedule.batching.binpack import plan_micro_batches


@given(
    st.lists(st.integers(1, 60), max_size=30),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["padded", "count", "budget"]),
)
def test_plans_hold_each_sample_once_within_their_limits(lengths, dp, multiple, mode):
    options = {"packing": mode != "padded", "max_tokens": 50 if mode == "budget" else None}
    plan = plan_micro_batches(dict(enumerate(lengths)), dp_size=dp, micro_batch_size=3, multiple_of=multiple, **options)
    bins = [indices for own in plan for indices in own]
    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert [len(own) for own in plan] == [len(plan[0])] * dp
    assert len(plan[0]) % multiple == 0 < len(plan[0])
    sizes = [sum(lengths[index] for index in indices) for indices in bins]
    assert all(
        (size <= 50 or len(b) == 1) if mode == "budget" else len(b) <= 3 for size, b in zip(sizes, bins, strict=True)
    )
    loads = [sum(lengths[index] for indices in own for index in indices) for own in plan]
    assert max(loads) - min(loads) <= max(sizes)
