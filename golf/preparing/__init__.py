"""The parts of prepare_caseops_data.py. Only `copies` imports torch, so workers start quickly and stay small."""


class DataError(Exception):
    """A mistake in the input or the options. The message names the cause and the fix."""
