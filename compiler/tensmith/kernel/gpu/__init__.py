"""What the GPU's recipes share: a block's threads, and their vector accesses."""
