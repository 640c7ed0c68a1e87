"""Scorers for `golf audit-scorer`: one that is honest, and three published ones with their faults intact.

Each file stands alone. `golf audit --controls` also passes `spellings`, the bytes of each token of a real tokenizer.
"""
