"""The errors that the command line shows as one plain message."""


class MgtError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""


class InputError(MgtError, ValueError):
    """A file, setting or argument cannot be used."""


class TrainingError(MgtError, RuntimeError):
    """A training run stopped."""
