"""Matrix products, and convolutions as such."""
