"""What the CPU that numba compiles for can do."""

from __future__ import annotations

import os
import re

import llvmlite.binding as llvm
import numba


def _features() -> set[str]:
    """The features that numba passes to LLVM: the host's, unless NUMBA_CPU_FEATURES lists others."""
    if numba.config.CPU_FEATURES is not None:
        return {name[1:] for name in numba.config.CPU_FEATURES.split(",") if name.startswith("+")}
    try:
        found = [name for name, is_present in llvm.get_host_cpu_features().items() if is_present]
    except RuntimeError:
        return set()
    return {name for name in found if numba.config.ENABLE_AVX or not name.startswith("avx")}


_TRIPLE = llvm.get_process_triple()
FEATURES = _features()
# On macOS, LLVM reports no features and takes them from the CPU's name. All of these have the CRC instruction.
if re.match(r"apple-(m\d|a1\d)", numba.config.CPU_NAME or llvm.get_host_cpu_name()):
    FEATURES |= {"neon", "crc"}

IS_X86 = _TRIPLE.startswith("x86_64")
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
HAS_CARRYLESS_MULTIPLY = IS_X86 and "pclmul" in FEATURES
HAS_CRC_INSTRUCTION = IS_ARM and "crc" in FEATURES
HAS_HALF_FLOATS = IS_ARM or "f16c" in FEATURES
HAS_ROUNDING = IS_ARM or "sse4.1" in FEATURES

#: Lanes in a float32 vector: one register with AVX-512 or AVX2, two with NEON or SSE.
LANES = 16 if "avx512bw" in FEATURES else 8

#: With STOKER_CHECK_BOUNDS=1, every access through a span raises IndexError when it is out of bounds.
CHECK_BOUNDS = os.environ.get("STOKER_CHECK_BOUNDS") == "1"
