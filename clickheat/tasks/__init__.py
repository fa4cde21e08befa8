"""What is predicted: the tasks, their label tables and side targets, and the split by time."""
