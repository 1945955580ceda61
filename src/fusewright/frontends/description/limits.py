"""What a description may hold at most. Real ones stay a hundred times below, rank apart."""

FILE_BYTES = 16 << 20
OPERATORS = 20_000
ARGUMENTS = 4_096  # inputs, and outputs
RANK = 16  # operators add axes of their own, and NumPy 1 stops at 32
ELEMENTS = 1 << 40  # of one tensor
SIZE_NESTING = 32  # calls and references within one entry of `symbol_calc_expr`
SIZE_TEXT = 2_000  # characters of one entry, as written and once multiplied out
