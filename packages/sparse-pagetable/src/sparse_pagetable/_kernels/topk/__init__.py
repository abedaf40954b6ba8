"""The exact top k of each row of scores."""
