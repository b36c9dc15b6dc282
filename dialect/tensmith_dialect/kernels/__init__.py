"""What holds inside a kernel's region: its rules, and its reference interpreter."""
