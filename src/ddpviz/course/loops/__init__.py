"""A learner's own step as a training loop, and the edits that apply each fix to the text of a loop."""
