"""Reaches what only NVIDIA's Hopper has: its warpgroups, and local memory beyond the 48 KiB that OpenCL gives.

Both need the target sm_90a, for which the driver's compiler has no option. But its binaries are PTX text. So such
instructions are written as comments that begin with `MARK`, and the binary is built again without the marks.
"""

from fusion.gpu_kernels.source import KERNEL_NAME

GENERATION = 9
MARK = "//sm_90a "
LOCAL_BYTES = 192 << 10
# Adds 1, if the driver builds it and gives it the memory. It uses neither, since a fault would end all work on the GPU.
TRIAL = f"""__kernel void {KERNEL_NAME}(__global float *x) {{
    if (x[get_global_id(0)] < 0)
        asm volatile("{MARK}{{ .shared .align 1024 .b8 room[{LOCAL_BYTES}]; "
                     "wgmma.fence.sync.aligned; st.volatile.shared.u32 [room], 0; }}" ::: "memory");
    uint given = 0;
    asm volatile("{MARK}mov.u32 %0, %%total_smem_size;" : "+r"(given));
    x[get_global_id(0)] += given >= {LOCAL_BYTES};
}}"""


def retargeted(binary: bytes) -> bytes:
    return binary.replace(b".target sm_90,", b".target sm_90a,").replace(MARK.encode(), b"")
