"""General utilities: errors, files, formatting, linear algebra, compilation and parallelism. None is about SVMs."""
