"""Kernels for one level of the discrete wavelet transform.

Along each axis, downsampling is band[i] = Σₜ g[t] · signal[2i − pad_left + t], and upsampling is its
transpose. With g the reversed `dec` filters, they are analysis and its gradient. With g the `rec` filters,
they are the gradient of synthesis and synthesis itself.
"""
