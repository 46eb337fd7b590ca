"""How a launch's iterations are dealt to work-items. Map, row and column kernels differ only in this.

Times in these files are for 2**26 float32 elements. A copy takes 131 us on an H200, which is meant unless an H100 is
named; there it takes 182.
"""
