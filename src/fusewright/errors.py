"""The errors that input can cause, and those that are the compiler's own."""


class FusewrightError(Exception):
    """The base of every error that a description, a program, an option or an argument causes."""


class GraphError(FusewrightError):
    """Operands whose shapes or types do not fit their operator."""


class UnsupportedError(FusewrightError):
    """A valid request that this front end or target cannot express."""


class ScheduleError(FusewrightError):
    """A tiling that cannot be honoured."""


class RepositoryError(FusewrightError):
    """A tuning repository that is damaged, or cannot be read."""


class ArgumentError(FusewrightError):
    """Arrays that do not fit the kernel that they are passed to, or a setting out of range."""


class DeviceError(FusewrightError):
    """A GPU or its driver that is missing, or that reports an error."""


class InternalError(RuntimeError):
    """A fault of the compiler, which no input should cause."""


class MismatchError(InternalError):
    """Compiled code that differs from the interpreter, as FUSEWRIGHT_CHECK finds."""
