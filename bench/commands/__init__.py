"""The commands that check, compile and tune the kernels."""
