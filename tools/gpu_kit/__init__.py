"""A kit that runs the GPU tests on a machine with no network and no compiler."""
