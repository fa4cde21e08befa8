"""Applications of a run: explanations, findings, segments, campaigns, studies, reports and the server."""
