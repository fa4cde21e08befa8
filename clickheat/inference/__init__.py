"""The Run: a fitted model that can be saved, loaded and applied to new events."""
