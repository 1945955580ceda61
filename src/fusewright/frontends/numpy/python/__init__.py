"""Reads Python functions: their bytecode, their values and their control flow."""
