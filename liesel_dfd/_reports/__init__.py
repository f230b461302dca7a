"""Tables, checks and plots of a fitted model."""
