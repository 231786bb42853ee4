"""What follows PyTorch: its arguments, its private names, and the calls that go back to it."""
