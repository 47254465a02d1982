"""Benchmarks. Run each from the root of the repository, such as `python -m benchmarks.head`."""
