"""What runs the kernels without knowing any of them: custom operators, autograd, launches and tiles."""
