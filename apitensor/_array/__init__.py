"""`Array`, its dtypes and indices, the intake of arguments, and eager dispatch."""
