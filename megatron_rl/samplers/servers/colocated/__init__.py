"""Starts SGLang or vLLM servers on the training GPUs, which the trainer and the servers then use in turns.

A *team* is the ranks whose GPUs one server uses. Its first rank starts the server and controls it, and all its ranks
send it their requests. No request or weight crosses nodes over HTTP, and no file is shared between nodes.

    sampler.py    the turns: offload, wake, send the weights, sample, sleep, reload
    for_engine.py the same turns around `Engine.sample`
    team.py       a team, and its collective calls of its server
    transfer.py   weights by CUDA IPC or through shared memory
    commands.py   each server's command line and environment
    sizes.py      a server's number of GPUs, and its part of their memory
    process.py    one server's process, port, key and log
    watchdog.py   the program that ends a server when its rank is gone
"""
