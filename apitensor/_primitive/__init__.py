"""How an operation becomes a JAX primitive: its rules, the choice of path, sharding and reports."""
