"""The parts of prepare_caseops_data.py. Those that workers use import no torch, to start quickly and stay small."""


class DataError(Exception):
    """A mistake in the input or the options. The message names the cause and the fix."""
