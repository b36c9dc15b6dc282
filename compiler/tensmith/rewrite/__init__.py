"""Users' own rewrites. The compiler's are in `tensmith.graph.rewrite`."""
