"""What a description may hold at most. Each limit lies far above what MindSpore writes."""

FILE_BYTES = 16 << 20
CONTAINERS = 600_000  # JSON arrays and objects, each of which takes far more memory than text
OPERATORS = 20_000
ARGUMENTS = 4_096  # the inputs, and the outputs, of the kernel or of one operator
RANK = 16  # operators add axes of their own, and NumPy 1 stops at 32
ELEMENTS = 1 << 40  # of one tensor
LIST_LENGTH = 2 * RANK  # of a constant, or of an attribute that lists axes or sizes

# Formulas can double with each operator, so they have limits of their own.
UNKNOWN_DIMENSIONS = 8  # of one tensor
SIZE_TERMS = 64  # of a tensor's element count, multiplied out
SIZE_NESTING = 32  # calls and references within one entry of `symbol_calc_expr`
SIZE_STEPS = 64  # divisions, minima and maxima within one size
SIZE_TEXT = 2_000  # characters of one size, as written and once multiplied out

# Of a Custom operator's function.
SOURCE_CHARACTERS = 1 << 17
SOURCE_TERMS = 10_000  # statements and expressions, at all levels
SOURCE_NESTING = 120  # of statements and expressions within one another
LOOP_DEPTH = RANK
TUPLE_LENGTH = 256  # counting the items of nested ones
