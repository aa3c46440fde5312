"""Portable vectors, raw memory and atomic operations for numba. All of Stoker's LLVM IR is in this package."""
