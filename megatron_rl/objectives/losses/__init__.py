"""The built-in losses. Each is a registered `Loss` class that gives only its formula.

A new file here must be imported in objectives/__init__.py, which registers it.
"""
