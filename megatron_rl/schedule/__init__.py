"""Global batch -> micro-batches -> forward step -> loss hook.

Either every rank holds the whole global batch, and works out the same plan and the same denominators; or each DP rank
holds its own samples, and its `Peers` tell it the few numbers that it needs of theirs.
Axis suffixes: B rows, S positions on this CP rank, N loss tokens.
"""
