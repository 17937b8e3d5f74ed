"""Activations, convolution and models. Pure."""
