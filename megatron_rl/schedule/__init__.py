"""Global batch -> micro-batches -> forward step -> loss hook.

Every rank holds the whole global batch, so every rank works out the same plan and the same denominators.
Axis suffixes: B rows, S positions on this CP rank, N loss tokens.
"""
