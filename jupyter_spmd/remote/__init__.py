"""The half that runs on the nodes. It travels as a zip and needs only ipykernel there."""
