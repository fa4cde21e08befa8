"""Event data: reading, sharding, sorting into sessions, validation, and simulation."""
