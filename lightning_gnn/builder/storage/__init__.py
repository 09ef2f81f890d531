"""Writing a build's files, and working memory that spills to disk."""
