"""What a model's files hold. `opening.open_model` gives a `Model` for any format."""
