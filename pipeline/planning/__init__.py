"""Turning each output's list of operations into the steps that will run."""
