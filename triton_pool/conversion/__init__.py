"""The parts of `replace_pooling`."""
