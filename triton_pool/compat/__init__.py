"""Every private call: one file for torch, one for Triton."""
