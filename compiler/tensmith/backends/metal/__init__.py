"""Metal source for Apple's GPUs."""
