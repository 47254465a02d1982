"""Mistral AI's families."""
