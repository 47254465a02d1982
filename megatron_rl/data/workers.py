"""Work that is cut into shares, on this machine's cores."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from megatron_rl.base.errors import InputError

T = TypeVar("T")


def in_shares(work: Callable[[int], T], shares: int) -> list[T]:
    """This process takes share 0, and a fork of it each other one. The error of the earliest share is raised."""
    context = multiprocessing.get_context("fork")
    workers, pipes = [], []
    try:
        for share in range(1, shares):
            receiver, sender = context.Pipe(duplex=False)
            worker = context.Process(target=_serve, args=(work, share, receiver, sender))
            worker.start()
            sender.close()  # Now a worker that dies ends its pipe, and nobody waits for it.
            workers.append(worker)
            pipes.append(receiver)
        results = [work(0)]
        for pipe in pipes:
            result = pipe.recv()
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _serve(work: Callable[[int], object], share: int, receiver: Connection, sender: Connection) -> None:
    receiver.close()  # Or sending would block for good once the parent is gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends this process.
    try:
        sender.send(work(share))
    except (InputError, OSError) as error:
        sender.send(error)
