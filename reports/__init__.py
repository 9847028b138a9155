"""The result model, and its renderings: rich, JSON, JUnit, Markdown and HTML."""
