"""Records what happens to the GPUs as events, and selects those that a caller may see."""
