"""What a model is: families and the table of types as data, and naming, binding and checking."""
