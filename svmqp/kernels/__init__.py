"""Kernel functions, and the Gram matrix through which solvers, the certificate and prediction evaluate them."""
