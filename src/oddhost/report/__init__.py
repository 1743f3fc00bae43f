"""Presentation of incidents: summaries in words, JSON, SVG charts and the HTML report."""
