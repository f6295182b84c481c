"""One renderer of the document model for each format: text, Markdown, HTML and LaTeX."""
