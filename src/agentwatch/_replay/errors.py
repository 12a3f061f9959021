"""The exceptions of recording and replay."""


class RecordingError(ValueError):
    """A stored run or a recording file cannot be read, written or replayed."""


class ReplayMismatch(AssertionError):
    """The code under replay diverged from the recording.

    Attributes:
        seq: The sequence ID of the step at which it diverged.
    """

    def __init__(self, message: str, seq: int = 0) -> None:
        super().__init__(message)
        self.seq = seq
