"""Generate synthetic shop events, product reviews and access logs."""
