"""Runs recipes of Tinker's cookbook side by side, each as `python -m` would, after importing their packages once.

Its argument is a JSON object of names and command lines. A recipe's output goes to NAME.log. Python's sockets refuse
any address but the loopback's before they look it up, and note it in outside.log.
"""

import json
import multiprocessing
import os
import runpy
import sys


def _stay_on_this_machine(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", b"127.0.0.1"):
            with open("outside.log", "a") as file:
                print(address, file=file)
            raise OSError(f"{address} is not the test's server.")


def _run(name, module, *arguments):
    with open(f"{name}.log", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [module, *arguments, f"log_path={name}"]
    runpy.run_module(f"tinker_cookbook.recipes.{module}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.addaudithook(_stay_on_this_machine)
    import datasets  # noqa: F401
    import tinker_cookbook.rl.train  # noqa: F401
    from tinker_cookbook.utils import cost_estimation
    from transformers import AutoTokenizer  # noqa: F401

    cost_estimation._pricing_fetched = (
        True  # rl/train would ask Tinker's site for its prices, and has no switch for it.
    )

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_run, args=(name, *line)) for name, line in json.loads(sys.argv[1]).items()]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print(json.dumps([process.exitcode for process in processes]))
