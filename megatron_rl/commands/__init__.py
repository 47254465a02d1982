"""Hold one file for each of `megatron-rl`'s commands. This folder may use every other.

A command starts from a `PreparedRun`, checks what it can in the parent process, and then starts the ranks.
"""
