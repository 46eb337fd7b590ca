"""From a graph to launches: grouping, lowering, memory assignment and dispatch."""
