"""The Triton kernels. Each file holds a kernel and then its planner, which builds the launch.

docs/kernels.md is the introduction.
"""
