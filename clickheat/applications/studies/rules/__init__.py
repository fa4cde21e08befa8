"""Association rules that describe converting sessions."""
