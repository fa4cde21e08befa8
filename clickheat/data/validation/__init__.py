"""Validation of the events before training and before scoring.

`checks.CHECKS` lists the named checks, `thresholds` holds their limits, and `activity.DailyActivity` is the table of
sessions per day that they read. The entry points are `validated_events.validate_training_events` and
`scoring.validate_scoring_events`.
"""
