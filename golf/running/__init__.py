"""Launching runs: the preflight and sweeps."""
