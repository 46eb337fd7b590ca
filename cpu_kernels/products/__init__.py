"""Matrix products and convolutions.

The code that sums is compiled once for each element type and tile width. It leaves a block of sums on the stack, in
the first-level cache, and calls the launch's epilogue on that block. So a new epilogue compiles as fast as a map.

`plan`, `weights` and `streams` choose the stages of a launch, and `variants` says what they are told. `tiles`,
`expanding`, `thin`, `panels`, `depthwise` and `epilogue` write code. `launches` describes the stages that the ordinary
skeletons run.
"""
