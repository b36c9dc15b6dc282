"""One folder for each algorithm, with its shared arithmetic and its CPU and GPU forms."""
