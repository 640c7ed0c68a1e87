"""Scorers that the default recipe does not use. train_gpt.py's table SCORERS names them.

A run executes such a file as a part of its own script, and counts its bytes. So a file may import libraries, and names
from train_gpt with `from train_gpt import ...`, but nothing from golf.
"""
