"""Describes a model, and builds its Megatron modules. It reads and writes no weights.

Megatron's `Arguments` or a Hugging Face config become a `ModelSpec`, which lists the layers. A `ModelSpec` becomes a
`TransformerConfig`, and then a `GPTModel` or a `HybridModel`. `families/` has one file for each Hugging Face model
type, and `mixers/` one for each way in which a layer mixes tokens. `extensions/` adds what published models have
and Megatron's layers lack.

It may use `text`, `schedule`, `attention` and the folders below those.
"""
