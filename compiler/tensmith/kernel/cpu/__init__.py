"""What the CPU's recipes share: tasks, sweeps in vectors, and scratch."""
