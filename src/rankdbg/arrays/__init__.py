"""One way to read torch tensors and NumPy arrays, without blocking or changing the job."""
