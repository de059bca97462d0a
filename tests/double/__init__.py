"""A C double of libnvidia-ml.so.1, and the machines that it pretends to be."""
