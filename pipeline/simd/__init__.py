"""Portable vectors, raw memory and atomics for numba. All of Stoker's LLVM IR is in this package.

Kernels import from the modules themselves, so that the compile cache sees what each depends on.
"""
