"""What a model may hold at most. Each limit lies far above what exporters write."""

FILE_BYTES = (2 << 30) - 1  # Protocol Buffers' own limit; external data does not count
RANK = 16  # operators add axes of their own, and NumPy 1 stops at 32
ELEMENTS = 1 << 40  # of one tensor
NODES = 200_000  # once functions are expanded and loops unrolled
NESTING = 24  # of subgraphs and functions within one another
PIECES = 4_096  # the tensors of a sequence, the taps of a filter, the rounds of an unrolled loop
SIZE_TEXT = 4_000  # characters of the formula for one tensor's element count
FOURIER_LENGTH = 8_192  # a transform is a product with a square table
