"""Any kernel: nested sums, loops, branches and stores, and results of different shapes."""
