"""The objective that a call means where it has Tinker's datums, or names its loss in Tinker's way."""

from collections.abc import Mapping, Sequence

from megatron_rl.base.errors import brief, require
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.objectives.objective import Objective, as_objective
from megatron_rl.types.samples import BEHAVIOUR
from megatron_rl.types.tinker import check_datum, is_datum

# Where Tinker's defaults differ from ours. Its GSPO has the narrow clip of the paper.
_TINKER_DEFAULTS = {"gspo": {"clip_low_threshold": 1 - 3e-4, "clip_high_threshold": 1 + 4e-4}}


def tinker_objective(loss_fn: object, loss_fn_config: Mapping[str, object] | None) -> Objective:
    """Build one loss with Tinker's defaults, summed over tokens."""
    require(isinstance(loss_fn, str), "loss_fn_config: name its loss too, as in loss_fn='ppo'.")
    config = {} if loss_fn_config is None else loss_fn_config
    require(isinstance(config, Mapping), f"loss_fn_config: expected keys and values, got {brief(config)}.")
    return Objective({loss_fn: {**_TINKER_DEFAULTS.get(str(loss_fn), {}), **config}}, aggregation="token-sum")


def objective_for(items: Sequence[object], given: object, peers: DataParallelGroup) -> Objective:
    """Build the objective for a batch, and check that it reads all that the datums hold. Every peer must call this.

    With datums, the bare name of a loss means what it means in Tinker.
    """
    if isinstance(given, str):
        # A peer with no samples must choose as the others do.
        kinds = set().union(*peers.gather({is_datum(item) for item in items}))
        require(
            len(kinds) < 2,
            f"The batch mixes Tinker's datums, for which '{given}' is a sum, with samples, for which it is a mean. "
            f"Choose one, as in Objective('{given}', aggregation='token-sum').",
        )
        if kinds == {True}:
            given = tinker_objective(given, None)
    objective = as_objective(given)
    fields_read = _fields_read(objective)
    for index, item in enumerate(items):
        if is_datum(item):
            check_datum(item, fields_read, f"sample {index}{peers.place}")
    return objective


def _fields_read(objective: Objective) -> set[str]:
    """List the sample fields that the objective can read, both required and optional."""
    names: set[str] = set()
    for term in objective.total().terms:
        names.update(term.needs, term.optional, [term.mask])
        if term.corrected:
            names.update(BEHAVIOUR, ["rollout_is_weights"])
        if term.teaching and term.teaching.stored:
            names.update(term.teaching.stored)
    if "advantages" in names:
        names.update(objective.advantage.needs)
    if not names.isdisjoint(BEHAVIOUR):
        names.update(BEHAVIOUR)  # Either stands in for the other.
    return names
