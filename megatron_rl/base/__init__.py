"""Helpers that know nothing of RL: errors, typed options, registries, atomic files, the hub and libraries' versions.

It uses no other folder.
"""
