"""Code that the commands share: messages, file I/O, system information, workers and user code."""
