"""GAE as a plain loop."""

import math
import statistics


def rewarded(samples):
    """With made-up rewards, groups, values and log-probs, where a sample has none."""

    def wave(number, speed):
        return [math.sin(number + speed * entry) for entry in range(len(samples[number]["tokens"]))]

    return [
        {"reward": math.cos(3 * n), "group": n % 2, "old_values": wave(n, 1)}
        | {"old_logprobs": wave(n, 2), "reference_logprobs": wave(n, 3)}
        | {name: value for name, value in sample.items() if name != "advantages"}
        for n, sample in enumerate(samples)
    ]


def plain_gae(samples, gamma=1.0, lam=1.0, kl_coef=0.0, whiten=True):
    """Each sample's advantages and returns, and the explained variance."""
    advantages, returns, places = [], [], []
    for number, sample in enumerate(samples):
        advantages.append([0.0] * len(sample["tokens"]))
        returns.append([0.0] * len(sample["tokens"]))
        reward, next_value, running = sample["reward"], 0.0, 0.0
        for entry in reversed(range(1, len(sample["tokens"]))):
            if sample["loss_mask"][entry]:
                reward -= kl_coef * (sample["old_logprobs"][entry] - sample["reference_logprobs"][entry])
                value = sample["old_values"][entry]
                running = reward + gamma * next_value - value + gamma * lam * running
                advantages[number][entry], returns[number][entry] = running, running + value
                reward, next_value = 0.0, value
                places.append((number, entry))
    flat = [advantages[number][entry] for number, entry in places]
    explained = 1 - statistics.variance(flat) / statistics.variance([returns[n][entry] for n, entry in places])
    if whiten:
        for number, entry in places:
            advantages[number][entry] -= statistics.mean(flat)
            advantages[number][entry] /= math.sqrt(statistics.variance(flat) + 1e-8)
    return advantages, returns, explained
