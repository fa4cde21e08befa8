"""Two published methods that run on any e-commerce event log: purchase rules and product trendiness."""
