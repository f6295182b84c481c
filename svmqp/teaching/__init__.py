"""Tools for teaching: the optimum in exact arithmetic, worked examples, and the grading of typed answers."""
