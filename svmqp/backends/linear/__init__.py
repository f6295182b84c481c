"""Methods for the linear kernel, which update w directly and never form the kernel matrix."""
