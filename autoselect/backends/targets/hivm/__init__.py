"""Runs HIVM, the last form that Huawei's compiler gives a kernel without CANN, on the CPU.

It is the compiler's program on ideal instructions. Each result is correctly rounded, subnormals
are kept, `vmax` and `vmin` pass NaN on, and nothing overlaps in time. A real A3 may differ in all
of these, so what is found here never stands in for the gate on a device.
"""
