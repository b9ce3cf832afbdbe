"""The review report: a static page with its pictures."""
