"""Moves tensors between files and the ranks' shards.

shards.py says which slices of which whole tensors each rank holds. load.py fills shards from a `WeightReader`, and
gather.py puts them together again for export.py. checkpoint.py reads and writes Megatron's own format. hf_reader.py
reads a Hugging Face folder, whose quantized tensors hf_files.py decodes. Nothing here knows of optimizers or
training. This folder may use models/, text/, schedule/ and the folders below those.
"""
