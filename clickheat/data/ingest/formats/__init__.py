"""Export formats: the fields of analytics vendors, and the access logs of web servers."""
