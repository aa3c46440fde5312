"""Prints the aarch64 instructions that the kernels compile to. None of that code is run.

Its arguments are datasets with images of each kind. Writing one here would run kernels.
"""

import sys

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from stoker.pipeline.simd import target

# Before the kernels' modules read them.
target.FEATURES, target.LANES = set(), 8
target.IS_X86 = target.HAS_CARRYLESS_MULTIPLY = False
target.IS_ARM = target.HAS_CRC_INSTRUCTION = target.HAS_HALF_FLOATS = target.HAS_ROUNDING = True


def assemble(library):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
    module = library._get_module_for_linking()
    for function in module.functions:
        if function.name.lower().startswith("nrt_") and not function.is_declaration:
            function.linkage = "available_externally"  # numba's runtime, which it has already lowered for this CPU.
        elif not function.is_declaration:
            function.linkage = "external"  # Otherwise LLVM drops what nothing calls.
    module.triple, module.data_layout = "aarch64-unknown-linux-gnu", str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def main():
    from stoker.pipeline.jit import kernels

    helpers = []

    def stop_at_ir(kernel, signature):
        helpers.append(kernels.routine(kernel.py_func))
        helpers[-1].compile(signature)

    kernels.compile_signature = stop_at_ir  # Before the modules below import it.
    from stoker import Loader, transforms
    from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
    from stoker.fields.jpeg import indexer, markers

    operations = [
        RandomResizedCropRGBImageDecoder(32),
        transforms.RandAugment(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.GaussianBlur(5),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(128, 64, np.float16),
    ]
    for path in sys.argv[1:]:
        Loader(path, pipelines={"image": operations})
    data = numba.uint8[::1]
    stop_at_ir(markers._read_segments, (data, data))
    stop_at_ir(indexer._fill_index, (data, numba.int64, data, data))
    text = "\n".join(assemble(result.library) for helper in helpers for result in helper.overloads.values())
    print(*sorted({line.split()[0] for line in text.splitlines() if line.startswith("\t")}))


with global_compiler_lock:
    main()
