"""From fused kernels to their code, one kernel at a time: cached, in this process or in others."""
