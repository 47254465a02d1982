def rollout(prompts, sample, tokenizer):
    """One turn, behind a hint that carries no loss."""
    contexts = [[*prompt.tokens, 0] for prompt in prompts]
    return [
        {
            "tokens": context + drawn.tokens,
            "loss_mask": [0] * len(context) + [1] * len(drawn.tokens),
            "sampling_logprobs": [0.0] * len(context) + drawn.logprobs,
            "truncated": drawn.truncated,
        }
        for context, drawn in zip(contexts, sample(contexts), strict=True)
    ]
