"""What a run tells its user: the JSON report, the closing summary and the HTML page."""
