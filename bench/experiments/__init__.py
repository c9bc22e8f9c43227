"""The `train`, `show` and `figure` commands, which compare pooling layers by accuracy and visually."""
