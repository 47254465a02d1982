"""Estimate by arithmetic the memory that a run needs on each rank, and find settings with which it would fit.

`estimate.py` takes a `Workload` through each pipeline `Stage`, and adds up `weights.py`, `training_pass.py`,
`sampling.py` and `servers.py`. `remedies.py` searches over workloads, and `report.py` puts the results in words. This
folder may use the rest of `training` except the loop, and every folder below it.
"""
