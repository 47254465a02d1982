"""Turns prompts into rewarded episodes.

The `RolloutManager` makes an `Episode` for each member of a prompt's group. The `EpisodeRunner` fills in its samples,
by calling the user's function against a sampler, and the rewards then score it. An episode stays on the rank that ran
it, and the other ranks receive only its `EpisodeStats`.

An episode's function gets a `Chat`. Its `TurnSampler` samples each `Turn`, for the chat itself or for a client of
server/, and the chat's `History` makes samples of them.

This folder may use rewards/, samplers/, the engine and the folders below them. It knows nothing of the config.
"""
