"""Showing that a score is real: the proof and the audit."""
