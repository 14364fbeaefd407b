"""The dense backend: sequences of linear and convolution layers, with explicit back-propagation."""
