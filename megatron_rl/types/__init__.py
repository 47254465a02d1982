"""The values that cross folders: samples, batches, sampling requests and Tinker's types.

It may use distributed/ and base/, and needs no Megatron.
"""
