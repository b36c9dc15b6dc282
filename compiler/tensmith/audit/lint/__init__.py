"""Says where a program for a GPU wastes the device, without a GPU and without data."""
