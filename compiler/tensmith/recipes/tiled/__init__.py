"""Products of matrices that exist a tile at a time, as in attention's backward."""
