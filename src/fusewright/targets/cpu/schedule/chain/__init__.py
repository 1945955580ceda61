"""Runs a chain of kernels block by block, so that a large value between them is never whole.

Attention is such a chain: a contraction, a softmax and another contraction, around the scores.
"""
