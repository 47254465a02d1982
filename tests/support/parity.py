"""The layouts and losses that many tests share, and one comparison of an Engine with the oracle."""

from megatron_rl import Objective
from support.oracle import assert_matches, expected
from support.ranks import layout, new_engine, on_ranks

ALL_TERMS = {"ppo": {}, "kl": {"weight": 0.3}, "entropy": {"weight": 0.05}, "cross_entropy": {"weight": 0.1}}
AGGREGATIONS = ["token-sum", "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
VIRTUAL = {"num_layers_per_virtual_pipeline_stage": 1}
OVERLAPPED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
LAYOUTS = {
    "one": layout(),
    "tp2": layout(tp=2),
    "tp2-sp": layout(tp=2, sequence_parallel=True),
    "pp2": layout(pp=2),
    "pp2-uneven": layout(pp=2, decoder_first_pipeline_num_layers=3),
    "pp2-virtual": layout(pp=2, **VIRTUAL),
    "cp2": layout(cp=2),
    "dp2": layout(dp=2),
    "cp4": layout(cp=4),
    "pp4": layout(pp=4),
    "cp2-dp2-overlapped": layout(cp=2, dp=2, **OVERLAPPED),
    "pp2-dp2-virtual-overlapped": layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED),
    "tp2-cp2-sp-recomputed": layout(tp=2, cp=2, sequence_parallel=True, **RECOMPUTED),
    "tp2-pp2-cp2-sp": layout(tp=2, pp=2, cp=2, sequence_parallel=True, recompute_granularity="selective"),
}


def train(model, samples, losses, aggregation="token-mean", **options):
    engine = new_engine(model, **options)
    return engine.forward_backward(samples, Objective(losses, aggregation=aggregation)), engine.gradients()


def check(model, samples, losses, shape, aggregation="token-mean", **options):
    results = on_ranks(shape[0], train, model, samples, losses, aggregation, **shape[1] | options)
    aux = options.get("moe_aux_loss_coeff", 0)
    assert_matches(results, expected(model, samples, losses, aggregation, options.get("temperature", 1), aux=aux))
    return results


EP2 = {"expert_model_parallel_size": 2}
MOE_LAYOUTS = {
    "one": layout(),
    "ep2": layout(dp=2, **EP2),
    "ep2-tp2": layout(tp=2, dp=2, sequence_parallel=True, **EP2),
    "ep2-folded-into-tp2": layout(tp=2, sequence_parallel=True, expert_tensor_parallel_size=1, **EP2),
    "tp2-whole-experts": layout(tp=2, sequence_parallel=True, expert_tensor_parallel_size=1),
    "ep2-pp2-recomputed": layout(pp=2, dp=2, **EP2, **RECOMPUTED),
    "ep2-cp2": layout(cp=2, **EP2),
    "ep2-tp2-pp2-cp2": layout(tp=2, pp=2, cp=2, sequence_parallel=True, **EP2),
}
