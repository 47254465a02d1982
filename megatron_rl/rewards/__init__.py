"""Scores finished episodes.

A sample is decoded into a `RewardInput`. Each `Reward` picks the arguments that its function names from that, and the
`RewardScorer` has the function called in a worker process, under a time limit. To add a built-in reward, write a
function in builtin.py and list it in `ALL` there. Those that ask a server are in services.py.

This folder may use samplers/ and the folders below it. Workers must start without importing torch, so this file,
worker.py, calls.py, builtin.py, services.py, answers.py and maths.py may use only each other, the servers' HTTP client,
and the torch-free modules of base/.
"""
