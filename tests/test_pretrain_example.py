"""The real `megatron.training.pretrain` on two ranks. Its checkpoints are checked against SGD in plain torch."""

import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import oracle
from support.commands import Command, gain, history
from support.oracle import assert_tensors_match
from support.pretrain_on_cpu import run_example
from support.ranks import World, new_engine, on_ranks

pytest.importorskip("megatron.training")
pytest.importorskip("megatron.core", minversion="0.21")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for machines without CUDA")

VOCAB, LAYERS, HEADS, BATCH, LR = 37, 4, 4, 8, 0.5
FLAGS = f"""
    --num-layers {LAYERS} --hidden-size 32 --num-attention-heads {HEADS} --seq-length 32 --max-position-embeddings 32
    --normalization RMSNorm --disable-bias-linear --init-method-std 0.1 --transformer-impl local
    --tokenizer-type NullTokenizer --vocab-size {VOCAB} --make-vocab-size-divisible-by 8
    --micro-batch-size 2 --global-batch-size {BATCH} --train-iters 2 --log-interval 1 --save-interval 1
    --optimizer sgd --sgd-momentum 0 --lr {LR} --lr-decay-style constant --weight-decay 0 --clip-grad 0
    --distributed-backend gloo --use-cpu-initialization --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-masked-softmax-fusion --no-rope-fusion --no-bias-gelu-fusion --no-save-optim --no-load-optim
"""
LAYOUTS = {
    "pp": "--pipeline-model-parallel-size 2",
    "virtual-pp": "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
    "tp": "--tensor-model-parallel-size 2 --sequence-parallel",
    "cp": "--context-parallel-size 2",
    "dp": "--overlap-grad-reduce",
    "dp-per-token": "--calculate-per-token-loss",
}


def make_samples():
    """Uneven, and too few for three batches. One is fully masked, and the last three make the loss negative."""
    generator, samples = torch.Generator().manual_seed(0), []
    for index, length in enumerate(torch.randint(3, 30, (19,), generator=generator).tolist()):
        mask = (torch.rand(length, generator=generator) < 0.7) & (torch.arange(length) > 0) & (index != 10)
        samples.append(
            {
                "tokens": torch.randint(VOCAB, (length,), generator=generator).tolist(),
                "loss_mask": mask.int().tolist(),
                "sampling_logprobs": (-3 - torch.rand(length, generator=generator)).tolist(),
                "advantages": torch.randn((), generator=generator).item() + 5 * (index >= 16),
            }
        )
    return samples


SAMPLES = make_samples()


def read_weights(folder, iteration, endings="weight"):
    reader = dcp.FileSystemReader(folder / f"iter_{iteration:07}")
    entries = reader.read_metadata().state_dict_metadata
    sizes = {name: entry.size for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
    weights = {name: torch.empty(size) for name, size in sizes.items() if name.endswith(endings)}
    dcp.load(weights, storage_reader=reader, no_dist=True)
    return weights


def logprobs(weights, tokens):
    """A GPT with learned positions and tied embeddings, written out."""

    def norm(states, weight):
        return F.rms_norm(states, weight.shape, weight, 1e-5)

    table = weights["embedding.word_embeddings.weight"][:VOCAB]
    states = table[tokens[:-1]] + weights["embedding.position_embeddings.weight"][: len(tokens) - 1]
    for layer in range(LAYERS):
        w = {name.split(".", 3)[3]: value[layer] for name, value in weights.items() if ".layers." in name}
        mixed = norm(states, w["linear_qkv.layer_norm_weight"]) @ w["linear_qkv.weight"].T
        query, key, value = mixed.unflatten(1, (HEADS, 3, -1)).permute(2, 1, 0, 3)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + attended.transpose(0, 1).flatten(1) @ w["linear_proj.weight"].T
        inner = F.gelu(norm(states, w["linear_fc1.layer_norm_weight"]) @ w["linear_fc1.weight"].T)
        states = states + inner @ w["linear_fc2.weight"].T
    logits = norm(states, weights["decoder.final_layernorm.weight"]) @ table.T
    return logits.log_softmax(1)[range(len(logits)), tokens[1:]]


def expected(weights, iteration):
    """PPO's loss, its number of tokens and its gradients, on the batch that is due at `iteration`."""
    weights, terms = {name: value.double().requires_grad_() for name, value in weights.items()}, []
    for sample in (SAMPLES * 2)[(iteration - 1) * BATCH : iteration * BATCH]:
        ratio = (logprobs(weights, sample["tokens"]) - torch.tensor(sample["sampling_logprobs"][1:])).exp()
        term = -torch.minimum(ratio * sample["advantages"], ratio.clamp(0.8, 1.2) * sample["advantages"])
        terms.append(term[torch.tensor(sample["loss_mask"][1:]) == 1])
    terms = torch.cat(terms)
    terms.mean().backward()
    return terms.mean().item(), len(terms), {name: value.grad for name, value in weights.items()}


def logged(output, iteration):
    (line,) = re.findall(rf"iteration +{iteration}/.*", output)
    return {name: float(value) for name, value in re.findall(r"\| (\S+): (\S+) (?=\|)", line)}


@pytest.fixture(scope="module")
def world():
    # Not the shared ranks: `pretrain` changes process-wide state.
    world = World(2)
    yield world
    world.close()


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in SAMPLES))
    return [*FLAGS.split(), "--samples", str(tmp_path / "samples.jsonl"), "--save", str(tmp_path / "run")]


def check_iteration(folder, output, iteration):
    before, after = read_weights(folder, iteration - 1), read_weights(folder, iteration)
    loss, tokens, gradients = expected(before, iteration)
    assert_tensors_match({name: (before[name] - after[name]) / LR for name in before}, gradients, 1e-4)
    assert logged(output, iteration)["n_loss_tokens"] == tokens
    assert logged(output, iteration)["last_loss"] == pytest.approx(loss, abs=1e-5)
    return loss


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_match_plain_torch(world, flags, tmp_path, layout):
    output = world.run(run_example, flags + LAYOUTS[layout].split())[-1]
    loss = check_iteration(tmp_path / "run", output, 2)
    assert logged(output, 2)["loss"] == pytest.approx(loss, abs=1e-5)  # As Megatron itself reduces it.


def test_resuming_continues_in_the_file(world, flags, tmp_path):
    flags += LAYOUTS["pp"].split()
    world.run(run_example, flags)
    output = world.run(run_example, [*flags, "--train-iters", "3", "--load", str(tmp_path / "run")])[-1]
    assert not re.search(r"iteration +2/", output)
    assert check_iteration(tmp_path / "run", output, 3) < 0


def through_an_engine(folder):
    shape = {"num_layers": LAYERS, "hidden_size": 32, "num_attention_heads": HEADS, "max_position_embeddings": 32}
    engine = new_engine(
        None, **shape, normalization="RMSNorm", add_bias_linear=False, vocab_size=VOCAB, load=folder / "run"
    )
    engine.save_state(folder / "ours/iter_0000001")
    (folder / "ours/latest_checkpointed_iteration.txt").write_text("1")


def test_megatron_training_loads_our_checkpoint_of_its_own(world, flags, tmp_path):
    world.run(run_example, flags)
    on_ranks(1, through_an_engine, tmp_path)
    again = ["--load", str(tmp_path / "ours"), "--save", str(tmp_path / "again"), "--finetune", "--lr", "0"]
    world.run(run_example, flags + again + LAYOUTS["pp"].split())
    before, after = (
        {name: w[:VOCAB] if "word" in name else w for name, w in read_weights(tmp_path / run, 2).items()}
        for run in ("run", "again")
    )
    torch.testing.assert_close(after, before, atol=0, rtol=0)


NEMOTRON = """
    --hybrid-layer-pattern M*|EM- --pipeline-model-parallel-size 2 --position-embedding-type none --squared-relu
    --untie-embeddings-and-output-weights --mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 4 --num-experts 4
    --moe-ffn-hidden-size 16 --moe-shared-expert-intermediate-size 16 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0 --moe-token-dispatcher-type alltoall
"""
RL = """
save: rl
lr: 1.0e-2
optimizer: adam
train_iters: 12
global_batch_size: 64
micro_batch_size: 32
save_interval: 12
rl: {prompts: 'generated:successors', rewards: {regex: {pattern: '^1'}}, group_size: 32, max_new_tokens: 2}
"""


@pytest.mark.slow
def test_a_hybrid_model_goes_from_megatron_training_to_rl_and_back(world, flags, tmp_path):
    pretraining = [*flags, *NEMOTRON.split(), "--losses", '{"cross_entropy": {}}']
    output = world.run(run_example, [*pretraining, "--train-iters", "3"])[-1]
    (tmp_path / "rl.yaml").write_text(RL)
    script = [*FLAGS.split(), *NEMOTRON.split()]

    # With a rate of 0, RL leaves the second iteration's weights as they are. transformers then has the third's loss.
    start = ["load=run/iter_0000002", "save=unchanged", "lr=0", "train_iters=1", "pipeline_model_parallel_size=1"]
    Command(tmp_path, "train", "rl.yaml", *start, "--", *script).wait()
    Command(tmp_path, "export", "unchanged", "exported").wait()
    wanted, _ = oracle.expected(str(tmp_path / "exported"), (SAMPLES * 2)[2 * BATCH : 3 * BATCH], {"cross_entropy": {}})
    assert logged(output, 3)["last_loss"] == pytest.approx(wanted["loss"], abs=1e-5)

    Command(tmp_path, "train", "rl.yaml", "--", *script, "--load", "run").wait()
    lines = history(tmp_path / "rl")
    assert gain(lines) > 0.2 and max(line["policy_drift_abs_p_mean"] for line in lines) < 1e-5

    again = ["--load", str(tmp_path / "rl"), "--save", str(tmp_path / "again"), "--finetune", "--lr", "0"]
    world.run(run_example, pretraining + again)
    theirs = read_weights(tmp_path / "again", 2, endings="")
    ours = read_weights(tmp_path / "rl", 12, endings="")
    torch.testing.assert_close(theirs, {name: ours[name] for name in theirs}, atol=0, rtol=0)
    assert {"decoder.layers.3.mixer.A_log", "decoder.final_norm.weight"} <= theirs.keys()


def refusal(flags):
    from megatron_rl import InputError

    with pytest.raises(InputError) as caught:
        run_example(flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("extra", "remedy"),
    [
        ("--rerun-mode validate_results", "Remove --rerun-mode"),
        ("--iterations-to-skip 2", "--iterations-to-skip"),
        ("--seq-length 8", "Raise --seq-length"),
    ],
)
def test_refusals_name_the_remedy(world, flags, extra, remedy):
    assert all(remedy in message for message in world.run(refusal, flags + extra.split()))
