"""Tables, figures and pages: solutions and comparisons for a terminal, and studies as HTML and Markdown."""
