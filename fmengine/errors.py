"""The one exception for failures that a user can cure."""


class FmengineError(ValueError):
    """Its message names the cause and the cure. The command line prints it without a traceback."""
