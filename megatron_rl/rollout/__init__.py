"""Prompts, samplers and rewards."""
