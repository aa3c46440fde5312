"""What the CPU that numba compiles for can do."""

from __future__ import annotations

import os

from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _FEATURE_LIST.split(",") if feature.startswith("+")}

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
