"""Vector spellings of the primitives that are more than an instruction or two, one family to a module.

A lane's result depends on that lane's operands alone: never on its neighbours, nor on the number of lanes.
"""
