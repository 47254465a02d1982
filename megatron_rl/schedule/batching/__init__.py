"""Turns a batch of samples into the micro-batches of each data-parallel rank.

planner.py decides which samples go where, with the bin packer in binpack.py and, for shared prefixes, with sharing.py.
packing.py then lays each micro-batch out as tensors. This folder may use what schedule/ may.
"""
