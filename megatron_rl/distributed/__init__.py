"""Starts ranks and keeps them in step: process groups, errors that reach every rank, and megatron-core on a CPU.

It may use base/ alone.
"""
