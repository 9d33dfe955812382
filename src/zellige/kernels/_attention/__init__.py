"""Attention: the function `attention`, and the macro `attend` for programs with other biases."""
