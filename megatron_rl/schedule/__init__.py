"""Takes a global batch through Megatron's pipeline schedule.

The `Runner` directs each pass. batching/ turns the batch into micro-batches, a `Step` hands them to the schedule, and
the `LossHook` turns each output into this rank's part of the loss. `Hooks` offers the same to a user's own loop.

Either every rank holds the whole global batch, and works out the same plan and the same denominators, or each DP rank
holds its own samples, and learns the few numbers that it needs of the others' through its `DataParallelGroup`.

This folder may use attention/, objectives/, head/, types/, distributed/ and base/.
Axis suffixes: B rows, S positions on this CP rank, T the samples' tokens, N loss tokens, H hidden size, W this rank's
vocabulary.
"""
