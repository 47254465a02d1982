"""The teachers to distil from.

A live teacher runs beside the student, and the head reads both at once. A teacher behind a server, or with another
tokenizer, can't: it scores the samples beforehand, and the loss reads those scores as it would stored ones.

Axis suffixes: N loss tokens, K the top-k, and J the token itself followed by the top-k.
"""
