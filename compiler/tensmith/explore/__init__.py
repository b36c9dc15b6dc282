"""`tensmith explore`: a compilation as one page, in which a source line leads to all it became."""
