"""Model diagnostics: gains curves, loss analysis and occlusion explanations."""
