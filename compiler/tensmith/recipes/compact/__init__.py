"""Stream compaction: the values at which a mask holds, without gaps."""
