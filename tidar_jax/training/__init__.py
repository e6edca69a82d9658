"""Block sampling, the objective, the train step and the loop around it."""
