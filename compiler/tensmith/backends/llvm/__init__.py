"""Legal loop IR to LLVM text, and that to machine code, as far as every target shares it."""
