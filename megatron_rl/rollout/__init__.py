"""Prompts in, rewarded episodes out."""
