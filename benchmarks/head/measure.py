"""What each rank runs: interleaved timings with their checks, or peak memory."""

import ctypes
import gc
import resource
import time

import psutil
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from benchmarks.head import steps
from benchmarks.head.cases import CASES
from benchmarks.head.contenders import CONTENDERS, entrants
from benchmarks.head.problem import Problem
from benchmarks.results import relative_error
from megatron_rl import enable_cpu
from megatron_rl.distributed import ranks


def join(rank, tp, store):
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // tp))
    enable_cpu()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, init_method=store.as_uri(), rank=rank, world_size=tp)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp)


def timings(shape, case_names, names, repeats):
    """case -> contender -> its `seconds` and `error`, or why it was `skipped`."""
    return {case_name: _time_case(Problem(shape, CASES[case_name]), names, repeats) for case_name in case_names}


def _time_case(problem, names, repeats):
    rows = {name: {} for name in entrants(names, problem.case, dist.get_world_size())}
    runs, wanted = {}, {}
    for number in range(repeats):
        # Ours goes first in the first round, as the others are checked against it; then the order turns about.
        for name in sorted(rows, key=lambda name: name != "ours")[:: -1 if number % 2 else 1]:
            row, contender = rows[name], CONTENDERS[name]
            if "skipped" in row or (contender.slow and number % 3):
                continue
            if contender.gpu and not torch.cuda.is_available():
                row["skipped"] = "it needs a GPU"
                continue
            try:
                if name not in runs:
                    runs[name] = _warmed_up(name, problem)
                seconds, loss = timed(runs[name], problem)
            except Exception as error:
                if name in ("ours", "products"):
                    raise
                rows[name] = {"skipped": _reason(error)}
                continue
            row.setdefault("seconds", []).append(seconds)
            if number == 0 and name != "products":
                row |= _check(name, problem, problem.outcome(loss), wanted)
            if ranks.is_first() and not torch.cuda.is_available():
                print(f"TP {dist.get_world_size()}, {problem.case.title}: {name} {seconds:.3f} s", flush=True)
    return rows


def _reason(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.partition(' (/')[0][:200]}"  # Import errors end with a local path.


def _warmed_up(name, problem):
    """A GPU compiles kernels for each shape. On a CPU a small problem does as well, and spares seconds."""
    build = getattr(steps, name)
    run = build(problem)
    if torch.cuda.is_available():
        timed(run, problem)
    else:
        timed(build(problem.small), problem.small)
    return run


def timed(run, problem):
    problem.clear()
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = run()
    torch.cuda.synchronize()
    return max(ranks.all_gather_object(time.perf_counter() - start)), loss


def _outcome(run, problem):
    return problem.outcome(timed(run, problem)[1])


def _check(name, problem, found, wanted):
    """The worst relative error of the loss and both gradients, on any rank. `wanted` keeps our outcomes."""
    if name == "ours" and not problem.case.distill:
        wanted["ppo"] = found
        return {}
    if name == "ours":
        found, reference = (_outcome(build(problem.small), problem.small) for build in (steps.ours, steps.plain_jsd))
    elif CONTENDERS[name].cross_entropy:
        if "cross_entropy" not in wanted:
            wanted["cross_entropy"] = _outcome(steps.ours(problem, "cross_entropy"), problem)
        reference = wanted["cross_entropy"]
    else:
        reference = wanted["ppo"]
    errors = [relative_error(value, getattr(reference, key)) for key, value in vars(found).items()]
    return {"error": max(ranks.all_gather_object(max(errors)))}


def memory(probes):
    """For each (shape, case, contender), the most bytes that a rank held beyond the inputs and `main_grad`."""
    return [_peak(Problem(shape, CASES[case_name]), name) for shape, case_name, name in probes]


def _peak(problem, name):
    run = _warmed_up(name, problem)
    problem.clear()
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return max(ranks.all_gather_object(torch.cuda.max_memory_allocated() - before))
    ctypes.CDLL(None).malloc_trim(0)  # Or the run could reuse freed pages unseen.
    before = psutil.Process().memory_info().rss
    run()
    # The peak of the process's whole life, so it may overstate a small run, but never understates one.
    return max(ranks.all_gather_object(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before))
