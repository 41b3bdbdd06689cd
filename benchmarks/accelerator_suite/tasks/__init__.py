"""A workload for each built-in task: random weights at a real size, and made-up data."""
