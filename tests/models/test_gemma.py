"""Each kind of published Gemma model against transformers: gradients, the sharded sampler and the export."""

import pytest
from support import published
from support.gemma import CONFIGS, folder_of
from support.parity import EP2, OVERLAPPED, RECOMPUTED, VIRTUAL
from support.ranks import layout

slow = pytest.mark.slow
SP = {"sequence_parallel": True}


@pytest.mark.parametrize("name", CONFIGS)
def test_on_one_rank(name):
    metrics, _ = published.check(folder_of(name), layout())
    assert metrics["tokens/computed"] < metrics["tokens/given"]


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("3-1b", {}),
        ("3-27b", SP),
        ("4-E2B", {"share_prefixes": False, "packing": False}),
        ("4-E2B", SP | RECOMPUTED),
        ("4-12B", {"share_prefixes": False}),
        ("4-26B-A4B", {}),
    ],
)
def test_under_tp_and_pp(name, options):
    published.check(folder_of(name), layout(tp=2, pp=2, **options))


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("3-27b", {"share_prefixes": False, "recompute_granularity": "selective"}),
        ("4-E4B", {"share_prefixes": False, "packing": False}),
        ("4-E2B", RECOMPUTED),
        ("4-26B-A4B", EP2 | RECOMPUTED),
    ],
)
def test_under_cp_and_ep(name, options):
    published.check(folder_of(name), layout(cp=2, **options))


@slow
def test_keys_and_embeddings_cross_virtual_stages():
    published.check(folder_of("4-E2B"), layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED))
