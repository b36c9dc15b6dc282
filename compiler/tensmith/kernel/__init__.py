"""What recipes are made of: a kernel's values at a point, and the fixed order of sums."""
