"""Serves the model over HTTP, to clients that were written for OpenAI's, Anthropic's or Tinker's API.

The `HTTPEndpoint` gives each chat an API key and a `Session`. `openai` and `anthropic` each translate one wire format
to a `ChatRequest`, and back from `Answer`s. The session decides which earlier turn a request extends. `http` has what
any server here needs: the start-up, the check of keys and the limit on bodies. `tinker/` is the other server,
which `megatron-rl serve` runs.

This folder may use service/, rollout/ and the folders below it. It knows nothing of the config.
"""
