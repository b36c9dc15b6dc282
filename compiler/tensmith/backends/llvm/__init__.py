"""Loop IR as LLVM text, as far as every target shares it."""
