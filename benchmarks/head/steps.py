"""Each contender: a problem -> a function that runs forward and backward once, and returns the loss.

A peer is imported inside its own function, so that a missing one costs only its row.
"""

import shutil

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func

from benchmarks.head.problem import ENTROPY_WEIGHT, TOP_K
from megatron_rl import Hooks, Objective


def ours(problem, losses=None, samples=None):
    """As the trainer runs it: validation, planning, Megatron's schedule and the metrics are all timed."""
    ppo = {"ppo": {}, "entropy": {"weight": ENTROPY_WEIGHT}}
    jsd = {"distill": {"support": "student_top_k", "alpha": 0.5, "top_k": TOP_K, "add_tail": True}}
    objective = Objective(losses or (jsd if problem.case.distill else ppo))
    hooks = Hooks(problem.model, micro_batch_size=len(problem.samples), packing=True, skip_zero_advantages=True)

    def run():
        step = hooks.step(samples or problem.samples, objective, teacher=problem.teacher)
        get_forward_backward_func()(**step.schedule_arguments)
        return step.metrics()["loss"]

    return run


def products(problem):
    """The floor: whole products over the loss tokens alone, with no allocation and no collective."""
    hidden_NH, weight_WH = problem.hidden_TH.detach()[: problem.live], problem.weight_WH.detach()
    logits_NW = hidden_NH.new_zeros(len(hidden_NH), len(weight_WH))
    hidden_grad_NH, weight_grad_WH = torch.zeros_like(hidden_NH), torch.zeros_like(weight_WH)

    def run():
        if teacher := problem.teacher:
            torch.mm(teacher.hidden_TH[: problem.live], teacher.output_layer.weight.T, out=logits_NW)
        torch.mm(hidden_NH, weight_WH.T, out=logits_NW)
        torch.mm(logits_NW, weight_WH, out=hidden_grad_NH)
        torch.mm(logits_NW.T, hidden_NH, out=weight_grad_WH)

    return run


def _logits_T1W(model):
    return model.output_layer(model.hidden_TH[:, None])[0]


def _ppo(problem, logprobs_T, entropy_T):
    ratio_T, advantages_T = (logprobs_T - problem.old_logprobs_T).exp(), problem.advantages_T
    surrogate_T = torch.minimum(ratio_T * advantages_T, ratio_T.clamp(0.8, 1.2) * advantages_T)
    return -problem.mean(surrogate_T + ENTROPY_WEIGHT * entropy_T.float())


def _sharded_cross_entropy(problem, function, *arguments):
    def loss():
        return problem.mean(function(_logits_T1W(problem.model), problem.targets_T[:, None], *arguments)[:, 0])

    return lambda: problem.backward(loss())


def megatron(problem):
    return _sharded_cross_entropy(problem, tensor_parallel.vocab_parallel_cross_entropy)


def megatron_fused(problem):
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    group = parallel_state.get_tensor_model_parallel_group()
    return _sharded_cross_entropy(problem, fused_vocab_parallel_cross_entropy, group)


def verl_sharded(problem):
    from verl.utils.megatron.tensor_parallel import vocab_parallel_entropy, vocab_parallel_log_probs_from_logits

    # enable_cpu turns compilation off, which would slow verl's entropy down.
    stance = "default" if problem.hidden_TH.is_cuda or shutil.which("g++") else "force_eager"

    def loss():
        logits_T1W = _logits_T1W(problem.model)
        with torch.compiler.set_stance(stance):
            entropy_T1 = vocab_parallel_entropy(logits_T1W)
        # A copy, as in verl's own engine: the cross-entropy overwrites the logits that the entropy has saved.
        logprobs_T1 = vocab_parallel_log_probs_from_logits(logits_T1W.clone(), problem.targets_T[:, None])
        return _ppo(problem, logprobs_T1[:, 0], entropy_T1[:, 0])

    return lambda: problem.backward(loss())


def verl_fused(problem, backend="torch"):
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    head = FusedLinearForPPO(impl_backend=backend)
    return lambda: problem.backward(_ppo(problem, *head(problem.hidden_TH, problem.weight_WH, problem.targets_T)))


def verl_liger(problem):
    import liger_kernel  # noqa: F401  Without it, verl would take its torch path and say nothing.

    return verl_fused(problem, "liger")


def torch_chunked(problem):
    from torch.nn import LinearCrossEntropyOptions
    from torch.nn.functional import linear_cross_entropy

    arguments = (problem.hidden_TH, problem.weight_WH, problem.labels_T)
    return lambda: problem.backward(linear_cross_entropy(*arguments, options=LinearCrossEntropyOptions()))


def liger(problem):
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda: problem.backward(loss(problem.weight_WH, problem.hidden_TH, problem.labels_T))


def cce(problem, **options):
    """By default it skips blocks of small probabilities, which under random weights are nearly all of them."""
    from cut_cross_entropy import linear_cross_entropy

    arguments = (problem.hidden_TH, problem.weight_WH, problem.labels_T)
    return lambda: problem.backward(linear_cross_entropy(*arguments, **options))


def cce_exact(problem):
    return cce(problem, filter_eps=None)


def plain_jsd(problem):
    """Not timed: no peer has this loss, so ours is checked against gathered logits on a small problem."""

    def probabilities_TV(model):
        return tensor_parallel.gather_from_tensor_model_parallel_region(_logits_T1W(model))[:, 0].double().softmax(1)

    def run():
        student_TV, teacher_TV = probabilities_TV(problem.model), probabilities_TV(problem.teacher)
        ids_TK = student_TV.argsort(dim=1, stable=True)[:, -TOP_K:]  # Of equals the higher id wins, as in the head.
        tops = [values_TV.gather(1, ids_TK) for values_TV in (student_TV, teacher_TV)]
        p, q = (torch.cat([top_TK, 1 - top_TK.sum(1, keepdim=True)], 1) for top_TK in tops)
        m = (p + q) / 2
        return problem.backward(problem.mean((p * (p / m).log() + q * (q / m).log()).sum(1) / 2))

    return run
