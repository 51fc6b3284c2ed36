"""What happens once around a `fit`: its arguments, the checks of its data, and its callbacks."""
