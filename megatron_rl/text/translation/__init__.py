"""Rewrites a student's sample for a teacher that has another tokenizer and another chat template.

`replies` finds the trained replies among the conversation's messages. `translator` writes each one in the teacher's
ids, behind the teacher's own prompt. `spans` pairs the two models' tokens by their bytes.
"""
