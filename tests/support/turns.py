"""Episodes with rewards for their turns, and their advantages as plain loops."""

import math
import random
import statistics


def episode_sample(turn_rewards, final, *, group, lengths=None, seed=0):
    """One episode's sample. Its turns have these rewards, with a tool's token before each."""
    generator, mask, turns = random.Random(seed), [], []
    for turn in range(len(turn_rewards)):
        length = lengths[turn] if lengths else generator.randint(1, 3)
        mask += [0] + [1] * length
        turns += [0] + [turn] * length
    sample = {"tokens": [generator.randrange(8) for _ in mask], "loss_mask": mask, "token_turns": turns, "group": group}
    sample["old_values"] = [math.sin(seed + entry) for entry in range(len(mask))]
    return sample | {"turn_rewards": turn_rewards, "reward": sum(turn_rewards) + final}


def plain_advantages(samples, name, gamma=1.0, lam=1.0, whiten=True):
    """Each sample's advantages at its loss tokens. Samples with the same `episode` are of one episode."""
    episodes = {sample.get("episode", number): sample for number, sample in enumerate(samples)}
    by_turn = {}
    for key, own in episodes.items():
        others = [one for other, one in episodes.items() if other != key and one["group"] == own["group"]]
        rewards = own["turn_rewards"]
        by_turn[key] = [own["reward"] - sum(rewards[:turn]) for turn in range(len(rewards))]
        if name not in ("gae", "reinforce_plus_plus"):
            early = [reward for one in others for reward in one["turn_rewards"][:-1]]
            average, baseline = statistics.fmean(early or [0]), statistics.fmean(one["reward"] for one in others)
            part = 1 if name == "rloo" else len(others) / (len(others) + 1)
            by_turn[key] = [part * (value + turn * average - baseline) for turn, value in enumerate(by_turn[key])]

    rows = []
    for number, sample in enumerate(samples):
        live = [entry for entry, weight in enumerate(sample["loss_mask"]) if weight]
        row = [by_turn[sample.get("episode", number)][sample["token_turns"][entry]] for entry in live]
        if name == "grpo":
            members = [by_turn[key] for key, one in episodes.items() if one["group"] == sample["group"]]
            variance = sum(statistics.fmean(value**2 for value in one) for one in members) / (len(members) - 1)
            row = [value / (math.sqrt(variance) + 1e-6) for value in row]
        elif name not in ("centered", "rloo"):
            values = [sample["old_values"][entry] if name == "gae" else 0 for entry in live] + [0]
            earned = [now - later for now, later in zip(row, [*row[1:], 0], strict=False)]
            errors = [reward + gamma * values[n + 1] - values[n] for n, reward in enumerate(earned)]
            row = [sum(error * (gamma * lam) ** k for k, error in enumerate(errors[n:])) for n in range(len(live))]
        rows.append(row)
    if whiten and name not in ("centered", "rloo", "grpo"):
        flat = [value for row in rows for value in row]
        mean, deviation = statistics.fmean(flat), math.sqrt(statistics.variance(flat) + 1e-8)
        rows = [[(value - mean) / deviation for value in row] for row in rows]
    return rows
