"""Compilation with numba."""
