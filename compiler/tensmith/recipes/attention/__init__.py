"""Two matrix products with a softmax between them."""
