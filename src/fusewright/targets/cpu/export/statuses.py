"""What an exported function returns, unless it is the number of a failed check."""

from enum import IntEnum


class Status(IntEnum):
    """The header has each as `FUSEWRIGHT_<name>`. Programs rely on the values."""

    OK = 0
    BAD_SIZES = -1
    NO_MEMORY = -2
    BAD_PROCESSOR = -3
    NO_WEIGHTS = -4
    BAD_WEIGHTS = -5
    OTHER_WEIGHTS = -6
